"""Results go to standard output, and messages to standard error. Text is never interpreted as markup."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from streamguard.research.evaluation import results

_REDIRECTED_WIDTH = 400  # Tables need no wrapping in a file or a pipe.
_CONDITION_HEADINGS = ("Preset", "Channel", "Judge", "Cloner", "Encoder")

_stdout_console = Console(
    markup=False, emoji=False, highlight=False, width=None if sys.stdout and sys.stdout.isatty() else _REDIRECTED_WIDTH
)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters by escape sequences, so that a file or app name cannot control the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_message(message: str) -> None:
    """Print one line on standard error."""
    stderr_console.print(escape_unprintable(message), soft_wrap=True)


def print_error(error: Exception | str) -> None:
    """Print `error` on standard error, prefixed with the program name."""
    print_message(f"streamguard: {error}")


def print_result(line: str, style: str | None = None) -> None:
    """Print one line on standard output, in a rich `style`."""
    _stdout_console.print(escape_unprintable(line), style=style, soft_wrap=True)


def print_json(record: dict[str, Any]) -> None:
    """Print `record` as one line of JSON on standard output."""
    print(json.dumps(record), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns on standard output."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    _stdout_console.print(table)


def print_results_table(table: "results.Table") -> None:
    """Print a research table. Conditions that are equal in every row move to the title, so that it fits a terminal."""
    constant_headings = [
        heading for heading in _CONDITION_HEADINGS if len({row.get(heading) for row in table.rows}) == 1
    ]
    constant_values = [table.rows[0][heading] for heading in constant_headings if heading in table.rows[0]]
    headings = [heading for heading in table.headings if heading not in constant_headings]
    print_result(": ".join([table.title, *constant_values]), "bold")
    print_result(table.note, "dim")
    print_table(headings, ([row.get(heading, "") for heading in headings] for row in table.rows))
    print_result("")


@contextmanager
def show_progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar if standard error is a terminal. Yield a function that advances it, in units of `total`."""
    from rich.progress import Progress

    with Progress(
        console=stderr_console,
        transient=True,
        redirect_stdout=_stdout_console.is_terminal,  # Otherwise piped results would move to standard error.
        disable=not stderr_console.is_terminal,
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)
