"""Chooses the features to read from a survey of some Examples."""

from collections.abc import Sequence
from typing import TypeAlias

from .._common.errors import InvalidArgumentError, brief
from .features import Feature

# A name, whether it is a feature list, its kinds, the records that have it, and its fewest and most values.
Surveyed: TypeAlias = tuple[str, bool, list[str], int, tuple[int, int] | None]


def is_infer(features: object) -> bool:
    return isinstance(features, str) and features == "infer"


def inferred_features(surveyed: Sequence[Surveyed], examples: int) -> dict[str, Feature]:
    if not examples:
        raise InvalidArgumentError("there are no records to infer features from")
    features = {}
    for name, sequence, kinds, records, lengths in surveyed:
        if not kinds or lengths is None:
            continue
        if len(kinds) > 1:
            raise _ambiguous(name, f"holds {' and '.join(kinds)} in different records")
        if name in features:
            raise _ambiguous(name, "is stored both as a plain feature and as a feature list")
        shape = shape_of(lengths, is_everywhere=records == examples)
        features[name] = Feature(kinds[0], shape, sequence=sequence)
    return features


def scalar_names(surveyed: Sequence[Surveyed]) -> list[str]:
    """The plain features that have exactly one value wherever they are present."""
    return [name for name, sequence, _, _, lengths in surveyed if lengths == (1, 1) and not sequence]


def shape_of(lengths: tuple[int, int], is_everywhere: bool) -> tuple[int, ...] | None:
    """A feature has a fixed shape only if every Example has equally many values of it."""
    fewest, most = lengths
    if not is_everywhere or fewest != most or most == 0:
        return None
    return () if most == 1 else (most,)


def _ambiguous(name: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f'feature {brief(name)} {problem}: pass a dict of features, not "infer" '
        "(reading then names the first record that differs)"
    )
