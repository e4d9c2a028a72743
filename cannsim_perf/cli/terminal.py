"""Prints lines and tables. Whatever a user named stays plain text."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

_PIPED_WIDTH = 500  # So that nothing is wrapped when output goes to a file.


def _console() -> Console:
    terminal = sys.stdout.isatty()
    return Console(
        markup=False,
        emoji=False,
        highlight=False,
        width=None if terminal else _PIPED_WIDTH,
        color_system="auto" if terminal and not os.environ.get("NO_COLOR") else None,
    )


def _plain(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", text)


def line(text: str = "", bold: bool = False) -> None:
    _console().print(_plain(text), style="bold" if bold else None, soft_wrap=True)


def complain(text: str) -> None:
    print("\n".join(map(_plain, text.split("\n"))), file=sys.stderr)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[str]], align: str) -> None:
    """`align` has an l or an r for each column."""
    grid = Table(box=None, show_header=header is not None, pad_edge=False)
    for index, side in enumerate(align):
        grid.add_column(
            _plain(header[index]) if header else "", justify="right" if side == "r" else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(_plain, row))
    console = _console()
    with console.capture() as captured:
        console.print(grid)
    sys.stdout.writelines(f"{each.rstrip()}\n" for each in captured.get().splitlines())
