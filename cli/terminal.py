"""What the commands print. Results go to stdout; progress and notes go to stderr."""

import itertools
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..engine.io.jsonfile import strict
from ..kernels.concurrency import on_compiling
from ..kernels.errors import printable


class Terminal:
    def __init__(self) -> None:
        # Users' names pass through here, so nothing is read as markup.
        self.out, self.err = (
            Console(file=file, markup=False, emoji=False, highlight=False)
            for file in (sys.stdout, sys.stderr)
        )
        self.wants_json = False

    def show(self, renderable: RenderableType) -> None:
        self.out.print(renderable)

    def line(self, content: object, style: str = "") -> None:
        """One unbroken line, so that it can be copied or searched for."""
        self.out.print(text(content, style), soft_wrap=True)

    def note(self, content: str) -> None:
        self.err.print(Text.assemble(("note: ", "cyan"), text(content)), soft_wrap=True)

    def error(self, content: str) -> None:
        self.err.print(Text.assemble(("error: ", "bold red"), text(content)), soft_wrap=True)

    def status(self, content: str) -> None:
        """Progress as lines, on a terminal only. A bar would fight with a script's own output."""
        if self.err.is_terminal:
            self.err.print(text(f"paddle-gradcheck: {content}", "dim"), soft_wrap=True)

    def json(self, document: Any) -> None:
        print(json.dumps(strict(document), indent=2, allow_nan=False), file=self.out.file)

    @contextmanager
    def progress(self, title: str, total: int | None) -> Iterator[Callable[..., None]]:
        """A bar, on a terminal only, with any kernel that is being compiled beside it.

        Yields `advance(new_title=None)`.
        """
        if not self.err.is_terminal:
            yield lambda title=None: None
            return
        from rich import progress  # slow to import, and most runs are quick

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[aside]}", style="dim", markup=False),
        )
        with progress.Progress(*columns, console=self.err, transient=True) as bar:
            task = bar.add_task(printable(title), total=total, aside="")
            numbers = itertools.count(1)

            def show(kernel: str) -> None:
                bar.update(task, aside=f"compiling kernel {next(numbers)}: {kernel}", refresh=True)

            with on_compiling(show):
                yield lambda title=None: bar.update(
                    task, advance=1, description=title and printable(title), aside=""
                )


def text(content: object, style: str = "") -> Text:
    return Text(printable(content), style)


def table(left: Iterable[str], right: Iterable[str] = ()) -> Table:
    """A table with text columns, which fold when they are long, and then number columns."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in left:
        grid.add_column(header, overflow="fold")
    for header in right:
        grid.add_column(header, justify="right", no_wrap=True)
    return grid


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def seconds_text(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.4g} {unit}"


def command_text(words: Iterable[object]) -> str:
    """A command that a shell reads back as these words."""
    return " ".join(_quoted(str(word)) for word in words)


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode(errors="surrogateescape")) + "'"
