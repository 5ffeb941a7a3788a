"""One table that fits a terminal's width. What has no room beside a name goes on lines below it."""

from collections.abc import Sequence
from typing import NamedTuple

from .._common.errors import printable

_GAP = "  "
_NARROWEST_NAMES = 16


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_number: bool = False

    @property
    def width(self) -> int:
        return max(len(printable(cell)) for cell in [self.heading, *self.cells])


def fits(columns: Sequence[Column], width: int) -> bool:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1) <= width


def terminal_width() -> int:
    from rich.console import Console

    return Console().width


def show(columns: Sequence[Column], details: Sequence[Sequence[str]], width: int) -> None:
    """`details` has the lines that go below each row. A name that is too long gets a line of its own."""
    from rich.console import Console
    from rich.style import Style

    console = Console()
    has_color = console.color_system is not None and not console.no_color and not console.legacy_windows

    def styled(text: str, style: Style) -> str:
        return style.render(text) if has_color else text

    names, *others = columns
    widths = [column.width for column in others]
    others_width = sum(widths) + len(_GAP) * len(others)
    name_width = min(names.width, max(width - others_width, _NARROWEST_NAMES))

    def rest_of_row(cells: list[str]) -> str:
        text = ""
        for cell, column, size in zip(cells, others, widths, strict=True):
            text += _GAP + (cell.rjust(size) if column.is_number else cell.ljust(size))
        return text.rstrip()

    heading = names.heading.ljust(name_width) + rest_of_row([column.heading for column in others])
    print(styled(heading, Style(bold=True)))
    rule = "─" if console.encoding.startswith("utf") else "-"
    print(rule * min(name_width + others_width, width))
    name_style = Style(color="cyan")
    for row, name in enumerate(map(printable, names.cells)):
        if len(name) > name_width:
            for line in _folded(name, width):
                print(styled(line, name_style))
            name = ""
        cells = [printable(column.cells[row]) for column in others]
        print(styled(name.ljust(name_width), name_style) + rest_of_row(cells))
        for detail in details[row]:
            for line in _folded(printable(detail), width - len(_GAP)):
                print(_GAP + line)


def _folded(text: str, width: int) -> list[str]:
    width = max(width, 1)
    return [text[start : start + width] for start in range(0, len(text), width)]
