"""The result of a conversion."""

from typing import NamedTuple

from .._common.errors import Error


class Report(NamedTuple):
    """What a conversion did or, in a dry run, would do."""

    format: str
    written: dict[str, str]
    """From each source name to its name in the result."""
    dropped: list[str]
    """The optimizer state that was left out."""
    skipped: list[Error]
    """The damage that `skip_damaged` passed over."""
    notices: list[str]
