"""How the demo looks. Whatever comes from a skill or a transcript is shown as plain text."""

import sys
from collections.abc import Iterable, Sequence
from io import TextIOWrapper
from itertools import count

from rich import box
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from skillyard.cli.terminal import one_line, visible

WIDEST = 100


class Screen:
    def __init__(self) -> None:
        # A terminal that cannot show Chinese is no reason to stop.
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        self._console = Console(markup=False, emoji=False, highlight=False)
        self._console.width = min(self._console.width, WIDEST)
        self._numbers = count(1)

    def heading(self, title: str, *, numbered: bool = True) -> None:
        number = f"{next(self._numbers)}. " if numbered else ""
        self._console.print(Text(f"\n{number}{title}", "bold cyan"))

    def say(self, words: str, style: str = "") -> None:
        self._indent(Text(visible(words), style))

    def quote(self, words: str) -> None:
        self.show(Text(visible(words), "green"))

    def command(self, line: str, purpose: str) -> None:
        """Never wrapped, so that it can be copied."""
        text = Text.assemble((f"   {one_line(line):33}", "bold"), (f" # {purpose}", "dim"))
        self._console.print(text, soft_wrap=True)

    def show(self, renderable: RenderableType) -> None:
        self._console.print()
        self._indent(renderable)

    def gap(self) -> None:
        self._console.print()

    def table(self, headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
        for heading in headings:
            table.add_column(heading, overflow="fold")
        for row in rows:
            table.add_row(*(Text("" if cell is None else one_line(cell)) for cell in row))
        self.show(table)

    def _indent(self, renderable: RenderableType) -> None:
        self._console.print(Padding(renderable, (0, 0, 0, 3), expand=False))
