"""Groups speakers by the columns of a speaker metadata table."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from streamguard.errors import UsageError
from streamguard.research.evaluation.corpus import read_table

_ID_COLUMNS = ("speaker", "speaker_id", "speaker id", "id", "name")  # in order of precedence
_MAX_DISTINCT_NUMBERS = 6  # A column with more is binned.
_BIN_COUNT = 3
_MISSING_VALUE = "not given"  # released: it appears in the JSON value `group`


def group_speakers(path: Path, speakers: Sequence[str], columns: Sequence[str] = ()) -> dict[str, list[str]]:
    """Group `speakers` by their values in the table at `path`.

    Args:
        path: A CSV or TSV table with one row per speaker.
        speakers: The speaker names.
        columns: The columns to group by. Default: all but the ID column.

    Returns:
        The speakers of each group, by the label "column: value".

    Raises:
        UsageError: If the table is missing or empty, lacks a column, lists none of `speakers`, or has conflicting rows.
    """
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    rows = read_table(path, quoted=True)
    if not rows:
        raise UsageError(f"{path} has no rows below its headings")
    headings = list(rows[0])
    id_column = next((name for name in _ID_COLUMNS if name in headings), headings[0])
    available_columns = [heading for heading in headings if heading and heading != id_column]
    if not available_columns:
        raise UsageError(f"{path} has no column other than the ID column {id_column}")
    requested_columns = [column.strip().lower() for column in columns] or available_columns
    if unknown := [column for column in requested_columns if column not in available_columns]:
        raise UsageError(f"cannot group by {', '.join(unknown)}: {path} has only {', '.join(available_columns)}")
    speaker_rows = [_find_speaker_row(speaker, rows, id_column, path) for speaker in speakers]
    if not any(speaker_rows):
        raise UsageError(f"column {id_column} of {path} lists none of the speakers, such as {speakers[0]!r}")
    groups = defaultdict(list)
    for column in requested_columns:
        labels = _label_values([row.get(column, "") for row in speaker_rows])
        for label, speaker in sorted(zip(labels, speakers, strict=True)):
            groups[f"{column}: {label}"].append(speaker)
    return dict(groups)


def _find_speaker_row(speaker: str, rows: list[dict[str, str]], id_column: str, path: Path) -> dict[str, str]:
    """Return the row of `speaker`, or an empty mapping if there is none."""
    matches = [row for row in rows if row[id_column].casefold() == speaker.casefold()]
    if not matches:
        matches = [row for row in rows if _normalize_speaker_id(row[id_column]) == _normalize_speaker_id(speaker)]
    if any(row != matches[0] for row in matches):
        raise UsageError(f"{path} has conflicting rows for speaker {speaker}")
    return matches[0] if matches else {}


def _normalize_speaker_id(speaker_id: str) -> str:
    """Reduce a numeric ID to its number: VCTK's table omits the "p" of "p225", and spreadsheets drop leading zeros."""
    return re.sub(r"^[ps]?0*(?=\d+$)", "", speaker_id.casefold())


def _label_values(values: list[str]) -> list[str]:
    """Return a group label per value. Case variants take the first spelling, and many numbers become quantile bins."""
    labels = {value.casefold(): value for value in reversed(values)} | {"": _MISSING_VALUE}
    numbers = {value: float(value.replace(",", ".")) for value in values if re.fullmatch(r"-?\d+([.,]\d+)?", value)}
    if len(numbers) > _MAX_DISTINCT_NUMBERS:
        numeric_values = [numbers[value] for value in values if value in numbers]
        edges = np.quantile(numeric_values, np.arange(1, _BIN_COUNT) / _BIN_COUNT)
        for value, number in numbers.items():
            same_bin = [other for other in numbers.values() if edges.searchsorted(other) == edges.searchsorted(number)]
            labels[value] = f"{min(same_bin):g} to {max(same_bin):g}"
    return [labels[value.casefold()] for value in values]
