"""Result tables and trial records, and their Markdown, HTML and CSV output."""

import base64
import csv
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from streamguard.research.evaluation.verification import bootstrap_interval
from streamguard.runtime.atomic_write import write_atomically
from streamguard.scoring.html import render_template

TableRow = dict[str, str]  # formatted cells, by heading
TrialRecord = dict[str, str | float | bool]  # one CSV row, by column name

_TEMPLATE_PATH = Path(__file__).with_name("results.html")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class Table:
    """A table of formatted cells. A row may omit any heading."""

    title: str
    note: str
    rows: list[TableRow] = field(default_factory=list)

    @property
    def headings(self) -> list[str]:
        """The headings of all rows, in order of first occurrence."""
        return list(dict.fromkeys(heading for row in self.rows for heading in row))

    @property
    def cells(self) -> list[list[str]]:
        """One list per row in the order of `headings`, with "" for an omitted cell."""
        return [[row.get(heading, "") for heading in self.headings] for row in self.rows]

    def to_dict(self) -> dict[str, object]:
        """Return the JSON object that `evaluate --json` prints. Its keys are released."""
        return {"title": self.title, "note": self.note, "rows": self.rows}

    def to_markdown(self) -> str:
        """Return a Markdown section with the title, the note and the table."""
        rows = [self.headings, ["---"] * len(self.headings), *self.cells]
        lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
        return "\n".join([f"## {self.title}", "", self.note, "", *lines, ""])


def format_rate(mask: np.ndarray, speaker_indices: np.ndarray) -> str:
    """Format the fraction of set entries in `mask` with its 95% interval over speakers, or "–" if `mask` is empty."""
    if not len(mask):
        return "–"
    low, high = bootstrap_interval(mask, speaker_indices)
    return f"{mask.mean():.1%} ({low:.0%}–{high:.0%})"


def write_html_report(path: Path, title: str, tables: list[Table], figures: dict[str, bytes]) -> None:
    """Write a self-contained HTML page. `figures` maps captions to PNG data."""
    encoded_figures = {caption: base64.b64encode(png).decode() for caption, png in figures.items()}
    _write_text(path, render_template(_TEMPLATE_PATH, title=title, tables=tables, figures=encoded_figures))


def write_results(base_path: Path, tables: list[Table], records: list[TrialRecord]) -> list[Path]:
    """Write `tables` to `base_path` + ".md" and ".html", and `records` to ".csv". Return the paths in that order."""
    markdown_path, html_path, csv_path = (Path(f"{base_path}{suffix}") for suffix in (".md", ".html", ".csv"))
    _write_text(markdown_path, "\n".join(table.to_markdown() for table in tables))
    write_html_report(html_path, "streamguard evaluate", tables, {})
    _write_csv(csv_path, records)
    return [markdown_path, html_path, csv_path]


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="replace")


def _write_csv(path: Path, records: list[TrialRecord]) -> None:
    columns = list(dict.fromkeys(column for record in records for column in record))
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({column: _escape_formula(value) for column, value in record.items()} for record in records)


def _escape_markdown(cell: str) -> str:
    single_line = " ".join(cell.split())
    return re.sub(r"([\\|<>*`\[\]&])", r"\\\1", single_line)


def _escape_formula(value: object) -> object:
    """Prevent CSV injection: prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
