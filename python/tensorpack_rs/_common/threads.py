"""The cap on threads."""

from .. import _native
from . import arguments


def set_threads(n: int) -> None:
    """Lets each call and each loader of this process use at most `n` threads, instead of all its cores."""
    _native.set_threads(arguments.integer("n", n, lowest=1))
