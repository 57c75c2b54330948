"""Lists a corpus's utterances from a manifest, the LibriSpeech or VCTK layout, or one subdirectory per speaker."""

import csv
import io
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from streamguard.audio.reader import find_audio_files
from streamguard.errors import UsageError

_LIBRISPEECH_STEM = re.compile(r"(?P<chapter>(?P<speaker>\d+)-\d+)-\d+")
_VCTK_STEM = re.compile(r"(?P<utterance>(?P<speaker>[ps]\d+)_\d+)(_mic[12])?")


@dataclass(frozen=True)
class Utterance:
    path: Path
    speaker: str
    role: str = ""  # "enroll" or "trial" if the manifest assigns one
    text: str = ""  # the transcript; empty if unknown


def read_corpus(path: Path, split: str | None = None, *, default_split: str = "eval") -> list[Utterance]:
    """List the utterances of a corpus without decoding any audio.

    Args:
        path: A corpus directory or a manifest file.
        split: The manifest split to read. Default: the only split, or else `default_split`.

    Raises:
        UsageError: If `path` does not exist, the manifest is invalid, or a file's speaker cannot be determined.
    """
    for manifest_path in (path, path / "manifest.tsv", path / "manifest.csv"):
        if manifest_path.is_file():
            return _read_manifest(manifest_path, split, default_split)
    if not path.is_dir():
        raise UsageError(f"{path}: no such directory")
    if split:
        raise UsageError(f"--split {split} requires a manifest, but {path} has none")
    # VCTK 0.92 contains every utterance twice, once per microphone.
    audio_paths = [audio_path for audio_path in find_audio_files(path) if not audio_path.stem.endswith("_mic2")]
    return [_infer_utterance(audio_path, path) for audio_path in audio_paths]


def group_by_speaker(utterances: list[Utterance]) -> dict[str, list[Utterance]]:
    """Return the utterances by speaker name, in their original order."""
    groups = defaultdict(list)
    for utterance in utterances:
        groups[utterance.speaker].append(utterance)
    return dict(groups)


def read_optional_text(path: Path) -> str:
    """Return the stripped text of `path`, or "" if there is no such file. Raises UsageError unless it is UTF-8."""
    try:
        return path.read_text(encoding="utf-8-sig").strip() if path.is_file() else ""
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it with the UTF-8 encoding") from error


def read_table(path: Path, *, quoted: bool) -> list[dict[str, str]]:
    """Read a table delimited by commas, semicolons or tabs.

    Args:
        path: A UTF-8 file with the headings in its first line.
        quoted: Whether `"` quotes fields in a tab-delimited file. With the other delimiters it always does.

    Returns:
        One mapping per non-empty row, by lowercase heading. A missing cell or column reads as "".
    """
    text = read_optional_text(path)
    header_line = text.partition("\n")[0]
    delimiter = max(",;\t", key=header_line.count)
    quote_character = '"' if quoted or delimiter != "\t" else None
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote_character)
    headings = [heading.strip().lower() for heading in next(reader, [])]
    padding = [""] * len(headings)
    padded_rows = ([*map(str.strip, cells), *padding] for cells in reader if any(cells))
    return [defaultdict(str, zip(headings, cells, strict=False)) for cells in padded_rows]


def infer_speaker(path: Path, directory: Path) -> str:
    """Return the speaker from a LibriSpeech or VCTK file name, else the first subdirectory of `directory`, else ""."""
    match = _LIBRISPEECH_STEM.match(path.stem) or _VCTK_STEM.match(path.stem)
    subdirectories = path.relative_to(directory).parts[:-1]
    if match and (match["speaker"] in subdirectories or not subdirectories):
        return match["speaker"]
    return subdirectories[0] if subdirectories else ""


def _read_manifest(manifest_path: Path, split: str | None, default_split: str) -> list[Utterance]:
    rows = read_table(manifest_path, quoted=False)  # A transcript may start with an unmatched quotation mark.
    available_splits = sorted({row["split"] for row in rows}) or [""]
    selected_split = split or (available_splits[0] if len(available_splits) == 1 else default_split)
    if selected_split not in available_splits:
        advice = "--split must be one of" if default_split == "eval" else "it has only"  # No option selects the others.
        raise UsageError(f"{manifest_path} has no split {selected_split!r}: {advice} {', '.join(available_splits)}")
    rows = [row for row in rows if row["split"] == selected_split]
    if not rows or not all(row["path"] and row["speaker"] for row in rows):
        raise UsageError(f"{manifest_path} must have the columns path and speaker, with a value in every row")
    if invalid_roles := {row["role"].lower() for row in rows} - {"", "enroll", "trial"}:
        raise UsageError(f"{manifest_path}: role must be enroll or trial, got {', '.join(sorted(invalid_roles))}")
    directory = manifest_path.parent
    return [
        Utterance(directory / row["path"].replace("\\", "/"), row["speaker"], row["role"].lower(), row["text"])
        for row in rows
    ]


def _infer_utterance(path: Path, corpus_directory: Path) -> Utterance:
    if match := _LIBRISPEECH_STEM.fullmatch(path.stem):
        transcript_path = path.with_name(f"{match['chapter']}.trans.txt")
        if transcript_path.is_file():
            return Utterance(path, match["speaker"], text=_read_chapter_transcripts(transcript_path).get(path.stem, ""))
    if (match := _VCTK_STEM.fullmatch(path.stem)) and path.parent.name == match["speaker"]:
        transcript_path = path.resolve().parents[2] / "txt" / match["speaker"] / f"{match['utterance']}.txt"
        return Utterance(path, match["speaker"], text=read_optional_text(transcript_path))
    if path.parent == corpus_directory:
        raise UsageError(f"cannot determine the speaker of {path}: use one subdirectory per speaker, or a manifest.tsv")
    speaker = path.relative_to(corpus_directory).parts[0]
    return Utterance(path, speaker, text=read_optional_text(path.with_suffix(".txt")))


@cache
def _read_chapter_transcripts(path: Path) -> dict[str, str]:
    """Return the transcripts in a LibriSpeech `.trans.txt` file, by audio file stem."""
    lines = (line.partition(" ") for line in read_optional_text(path).splitlines())
    return {stem: text for stem, _, text in lines}
