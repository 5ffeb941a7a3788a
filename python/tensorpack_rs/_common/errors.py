"""The exceptions, which the native module raises too."""


def printable(text: str) -> str:
    """Spells out the characters that could act on a terminal or forge a line of a log."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class Error(Exception):
    """The base of this library's errors. Failures of the operating system are `OSError`s instead."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self))


class DataLossError(Error):
    """A file is damaged or cut short, a shard is missing, or the region asked for was never saved."""


class FormatError(Error, ValueError):
    """The file is not of a format that this library reads."""


class NotFoundError(Error, KeyError):
    """There is no such name."""


class InvalidArgumentError(Error, ValueError):
    """A bad name, shape, dtype, layout, overlap or option, or use after `close()`."""


class OutOfRangeError(Error, IndexError):
    """An index or a read is past the end."""


class UnimplementedError(Error, NotImplementedError):
    """The file is valid, but beyond this library or one of its limits."""
