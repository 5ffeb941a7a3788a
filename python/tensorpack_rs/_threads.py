"""The cap on threads."""

from . import _arguments, _native


def set_threads(n: int) -> None:
    """Lets each call and each loader of this process use at most `n` threads, instead of all its cores."""
    _native.set_threads(_arguments.integer("n", n, lowest=1))
