"""Tables and progress bars on a terminal, plain text in a pipe. Text from a file is never markup."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._common.errors import printable

SUCCESS, DAMAGED, WRONG_CALL = 0, 1, 2

# rich takes about a millisecond a row.
_MOST_RICH_ROWS = 2000
_UNFOLDED_WIDTH = 24


def say(line: str = "") -> None:
    print(printable(line))


def complain(message: str) -> None:
    print(f"tensorpack-rs: {printable(message)}", file=sys.stderr)


def conclude(damage: Sequence[Exception]) -> int:
    """The exit code of a command that has shown what it could in spite of `damage`."""
    if not damage:
        return SUCCESS
    sys.stdout.flush()
    complain(f"{damage[0]}{'; verify lists all the problems' * (len(damage) > 1)}")
    return DAMAGED


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[str] = ()) -> None:
    """`right` names the columns of numbers."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    if sys.stdout.isatty() and len(rows) <= _MOST_RICH_ROWS:
        _rich_tables(headings, cells, widths, right)
        return
    # One very long name must not pad every line.
    columns = [
        (str.rjust if at in right else str.ljust, min(width, 120))
        for at, width in zip(headings, widths, strict=True)
    ]
    for row in (headings, *cells):
        print("  ".join(pad(cell, width) for cell, (pad, width) in zip(row, columns, strict=True)).rstrip())


def _rich_tables(
    headings: Sequence[str], cells: list[list[str]], widths: list[int], right: Sequence[str]
) -> None:
    """Long columns fold. Those that still do not fit go on in another table, beside the first again."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console, groups = Console(), [[0]]
    for column in range(1, len(headings)):
        needed = sum(min(widths[at], _UNFOLDED_WIDTH) + 2 for at in (*groups[-1], column))
        if needed > console.width and len(groups[-1]) > 1:
            groups.append([0])
        groups[-1].append(column)
    for group in groups:
        shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for at in group:
            justify: Any = "right" if headings[at] in right else "left"
            is_short, style = widths[at] <= _UNFOLDED_WIDTH, "" if at else "cyan"
            shown.add_column(headings[at], justify=justify, overflow="fold", no_wrap=is_short, style=style)
        for row in cells:
            shown.add_row(*(Text(row[at]) for at in group))
        console.line(group is not groups[0])
        console.print(shown)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar, from any thread."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total or None)
        yield lambda amount: bar.advance(task, amount)


def print_json(document: Any) -> None:
    print(json.dumps(_jsonable(document), indent=2))


def _jsonable(value: Any) -> Any:
    """JSON has no NaN, infinity, complex numbers or bytes, so those become strings."""
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    is_foreign = isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value))
    return str(value) if is_foreign else value


def size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{count} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
