"""Examples that come from, or go to, somewhere other than a TFRecord file."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from .. import _native
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .features import Feature, checked_features, named_columns
from .inference import inferred_features, is_infer


def parse_examples(
    blobs: Iterable[bytes | bytearray | memoryview], features: Mapping[str, Feature] | Literal["infer"]
) -> dict[str, Any]:
    """Serialized Examples or SequenceExamples as one batch, such as `TFRecords` gives."""
    if isinstance(blobs, bytes | bytearray | memoryview | str) or not isinstance(blobs, Iterable):
        raise InvalidArgumentError(f"blobs is a list of bytes, not {type(blobs).__name__}")
    examples = [blob if type(blob) is bytes else arguments.raw(blob) for blob in blobs]
    if is_infer(features):
        wanted = inferred_features(_native.survey_examples(examples), len(examples))
    else:
        wanted = checked_features(features)
    return named_columns(wanted, _native.parse_examples(examples, list(wanted.items())))
