"""`streamguard.leakage`: measures any voice conversion from directories of source, target and converted audio."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.api.arguments import validate_arguments
from streamguard.audio.preprocessing import SILENT_RMS
from streamguard.audio.reader import find_audio_files, read_mono
from streamguard.encoders import loading
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import EncoderSource
from streamguard.errors import AudioError, UsageError
from streamguard.protection.output_paths import OUTPUT_SUFFIXES
from streamguard.research.evaluation.corpus import infer_speaker
from streamguard.research.leakage.metrics import ConversionEmbeddings, LeakageResult
from streamguard.research.leakage.speaker_table import group_speakers
from streamguard.runtime.parallel import get_cpu_count, map_ordered

StrPath = str | os.PathLike[str]

_log_level_lock = threading.RLock()


@dataclass(frozen=True)
class _SpeakerFiles:
    """The audio files that measure one source speaker."""

    source_paths: list[Path]
    target_paths: list[Path]
    converted_paths: list[Path]
    source_indices: list[int]  # for each converted file, the index of its input in `source_paths`, or -1


@validate_arguments
def leakage(
    source: StrPath,
    target: StrPath,
    converted: StrPath,
    *,
    encoders: Sequence[EncoderSource] = (),
    speakers: StrPath | None = None,
    by: Sequence[str] = (),
    notify: Callable[[str], None] | None = None,
) -> list[LeakageResult]:
    """Measure how much of the source speakers' identity remains in converted speech.

    Args:
        source: The directory of the original speech: one speaker's files, or one subdirectory per speaker.
        target: The directory of speech of the conversion's target voice.
        converted: The directory of the converted speech, with the file names or subdirectories of `source`.
        encoders: The evaluation encoders. Default: ge2e.
        speakers: A CSV or TSV table with one row per speaker.
        by: The columns of `speakers` to group by. Default: all.
        notify: Called with each progress message, such as the start of a model download.

    Returns:
        For each encoder, the result for all speakers and then one result per group.

    Raises:
        UsageError: If a converted file matches no single source speaker, a speaker has fewer than two source files,
            or the table is invalid.
        AudioError: If a file is missing, unreadable or silent.
    """
    if by and speakers is None:
        raise UsageError(f"grouping by {by!r} requires a speaker table: pass --speakers")
    files_by_speaker = _collect_speaker_files(Path(source), Path(target), Path(converted))
    groups = {"all": list(files_by_speaker)}
    if speakers is not None:
        groups |= group_speakers(Path(speakers), list(files_by_speaker), [by] if isinstance(by, str) else by)
    with nullcontext() if notify is None else _forward_log_messages(logging.getLogger(loading.__name__), notify):
        evaluation_encoders = loading.load_required_encoders(encoders or ["ge2e"])

    paths = list(
        dict.fromkeys(
            path
            for files in files_by_speaker.values()
            for path in files.source_paths + files.target_paths + files.converted_paths
        )
    )
    embeddings_by_file = list(map_ordered(partial(_embed_file, evaluation_encoders), paths, get_cpu_count()))
    results = []
    for encoder_index, encoder in enumerate(evaluation_encoders):
        embeddings = {path: rows[encoder_index] for path, rows in zip(paths, embeddings_by_file, strict=True)}
        conversions = {name: _stack_embeddings(files, embeddings) for name, files in files_by_speaker.items()}
        for group, names in groups.items():
            results.append(LeakageResult.from_conversions([conversions[name] for name in names], encoder.name, group))
    return results


@contextmanager
def _forward_log_messages(logger: logging.Logger, callback: Callable[[str], None]) -> Iterator[None]:
    """Pass this thread's messages on `logger`, from level INFO, to `callback`. Handlers are unaffected."""
    thread_id = threading.get_ident()
    with _log_level_lock:
        original_level, effective_level = logger.level, logger.getEffectiveLevel()

        def forward_record(record: logging.LogRecord) -> bool:
            if threading.get_ident() == thread_id and record.levelno >= logging.INFO:
                callback(record.getMessage())
            return record.levelno >= effective_level

        logger.addFilter(forward_record)
        logger.setLevel(min(effective_level, logging.INFO))
        try:
            yield
        finally:
            logger.setLevel(original_level)
            logger.removeFilter(forward_record)


def _collect_speaker_files(
    source_directory: Path, target_directory: Path, converted_directory: Path
) -> dict[str, _SpeakerFiles]:
    """Return the files of each source speaker who has converted speech."""
    source_paths = [path for path in find_audio_files(source_directory) if not path.stem.endswith(OUTPUT_SUFFIXES)]
    sources = _group_paths_by_speaker(source_directory, source_paths)
    conversions = _match_converted_files(converted_directory, sources)
    for speaker in conversions:
        if len(sources[speaker]) < 2:
            raise UsageError(
                f"{source_directory} must contain two or more files of {speaker} to estimate within-speaker "
                f"variation, found {len(sources[speaker])}"
            )
    target_paths = find_audio_files(target_directory)
    targets = _group_paths_by_speaker(target_directory, target_paths)
    has_target_per_speaker = targets.keys() >= conversions.keys()
    return {
        speaker: _SpeakerFiles(
            source_paths=sources[speaker],
            target_paths=targets[speaker] if has_target_per_speaker else target_paths,
            converted_paths=list(source_indices),
            source_indices=list(source_indices.values()),
        )
        for speaker, source_indices in conversions.items()
    }


def _group_paths_by_speaker(directory: Path, paths: list[Path]) -> dict[str, list[Path]]:
    """Group `paths` by inferred speaker. Files without one belong to a speaker named after `directory`."""
    groups = defaultdict(list)
    for path in paths:
        if not path.exists():
            raise AudioError(f"{path}: no such file or directory")
        groups[infer_speaker(path, directory) or directory.resolve().name].append(path)
    return dict(groups)


def _match_converted_files(directory: Path, sources: dict[str, list[Path]]) -> dict[str, dict[Path, int]]:
    """Map each speaker to their converted files, and each file to its input's index in `sources[speaker]`, or -1."""
    source_indices_by_stem = defaultdict[str, dict[str, int]](dict)
    for speaker, paths in sources.items():
        for index, path in enumerate(paths):
            source_indices_by_stem[path.stem][speaker] = index
    # Converted files may share a directory with their sources.
    resolved_sources = {path.resolve() for paths in sources.values() for path in paths}
    all_paths = find_audio_files(directory)
    converted_paths = [path for path in all_paths if path.resolve() not in resolved_sources] or all_paths

    matches = defaultdict[str, dict[Path, int]](dict)
    for inferred_speaker, paths in _group_paths_by_speaker(directory, converted_paths).items():
        for path in paths:
            source_stem = Path(path.stem).stem if path.stem.endswith(OUTPUT_SUFFIXES) else path.stem
            source_indices = source_indices_by_stem[source_stem]
            candidates = [inferred_speaker] if inferred_speaker in sources else list(source_indices or sources)
            if len(candidates) != 1:
                raise UsageError(
                    f"cannot match {path} to a source speaker: use the source's file name or speaker subdirectory"
                )
            (speaker,) = candidates
            matches[speaker][path] = source_indices.get(speaker, -1)
    return dict(matches)


def _embed_file(encoders: list[Encoder], path: Path) -> list[Floats]:
    speech = read_mono(path)
    if speech.std() < SILENT_RMS:
        raise AudioError(f"{path} is silent")
    return [encoder.embed(speech) for encoder in encoders]


def _stack_embeddings(files: _SpeakerFiles, embeddings: dict[Path, Floats]) -> ConversionEmbeddings:
    return ConversionEmbeddings(
        source=np.array([embeddings[path] for path in files.source_paths]),
        target=np.array([embeddings[path] for path in files.target_paths]),
        converted=np.array([embeddings[path] for path in files.converted_paths]),
        source_indices=np.array(files.source_indices),
    )
