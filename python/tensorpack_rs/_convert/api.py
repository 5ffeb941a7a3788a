"""The public face of conversion. Its machinery loads on first use."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .._common.arguments import Path, Paths, StorageOptions
from .report import Report


def convert(
    src: Paths,
    dst: Path,
    *,
    format: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
    clean_names: bool = False,
    drop_optimizer: bool = False,
    cast: Any = None,
    shards: int | None = None,
    skip_damaged: bool = False,
    dry_run: bool = False,
    force: bool = False,
    storage_options: StorageOptions = None,
) -> Report:
    """Copies tensors among V1, V2, packages, safetensors and `.npz`, in memory that does not grow.

    `include` and `exclude` are globs over the source's names. `clean_names` removes TF 2's
    `/.ATTRIBUTES/VARIABLE_VALUE`, and then each (regex, replacement) of `rename` applies in turn.
    `cast` rounds the float tensors and refuses overflow. `skip_damaged` exports what survives, with
    a `RuntimeWarning` for each loss. An existing `dst` is refused without `force`.
    """
    from .conversion import Conversion

    conversion = Conversion(
        src,
        dst,
        format=format,
        shards=shards,
        force=force,
        skip_damaged=skip_damaged,
        storage_options=storage_options,
    )
    conversion.choose(include, exclude, drop_optimizer)
    conversion.name(clean_names, rename)
    conversion.prepare(cast)
    if not dry_run:
        conversion.write()
    for error in conversion.report.skipped:
        warnings.warn(f"skipped: {error}", RuntimeWarning, stacklevel=2)
    return conversion.report
