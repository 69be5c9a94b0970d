"""Print tables and sentences. Text from users and models is never read as markup."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _console(**options: Any) -> Console:
    return Console(markup=False, emoji=False, highlight=False, **options)


def _plain(text: str) -> str:
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def is_main_process() -> bool:
    """Whether this is the one process, of those launched, that prints the results."""
    return not int(os.environ.get("RANK", 0))


def say(text: str = "", *, error: bool = False) -> None:
    """Print a line, to standard error if it is about a fault."""
    _console(stderr=error).print(_plain(text), soft_wrap=True)


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. Cells fold, so nothing is left out."""
    columns = (Column(heading, overflow="fold") for heading in headings)
    grid = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, show_header=any(headings))
    for row in rows:
        grid.add_row(*map(_plain, row))
    say(title)
    console = _console()
    (console if console.is_terminal else _console(width=max(console.width, 120))).print(grid)
    say()


@contextlib.contextmanager
def resumable(out: object) -> Iterator[None]:
    """After Ctrl-C, say how to go on."""
    try:
        yield
    except KeyboardInterrupt:
        say(f"Stopped. To go on, run the same command with --out {out}", error=True)
        raise
