"""Finds, validates and reads audio files. The content of a file determines its format, and its name does not."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import soxr
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import pad_or_trim, validate_samples
from streamguard.audio.discovery import is_audio_file, list_directory_entries
from streamguard.audio.ffmpeg_backend.container import FFMPEG_REQUIREMENT, has_ffmpeg
from streamguard.audio.ffmpeg_backend.reader import FileScan, read_channel_layout, scan_with_ffmpeg
from streamguard.audio.ffmpeg_backend.timeline import Timeline
from streamguard.audio.sndfile_backend.parts import UnsupportedBySndfileError
from streamguard.audio.sndfile_backend.reader import scan_with_sndfile
from streamguard.audio.track import (
    BlockConsumer,
    Encoding,
    ResultT,
    SignalStats,
    Track,
    TrackScan,
    count_resampled_samples,
)
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.errors import AudioError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AudioFile:
    """A validated file with at least one audio track."""

    path: Path
    tracks: tuple[Track, ...]
    dropped_items: tuple[str, ...]  # what the tracks do not contain, as `not_kept` texts
    timeline: Timeline
    undecodable_tracks: tuple[str, ...]  # descriptions of the omitted tracks, which may hold a voice

    @classmethod
    def open(cls, path: Path) -> "AudioFile":
        """Decode each track once to validate and measure it, so that errors are raised before any processing.

        Raises:
            AudioError: if the file is missing, empty, truncated, corrupt or in an unsupported format.
        """
        file_scan = _scan_file(path, lambda blocks, *_: SignalStats.from_blocks(blocks))
        scans, undecodable_tracks = file_scan.track_scans, file_scan.undecodable_tracks
        tracks = tuple(
            Track(_complete_layout(path, scan), scan.result, scan.decode, scan.stream_index, scan.start_s)
            for scan in scans
        )
        dropped_items = dict.fromkeys(item for scan in scans for item in scan.dropped_items)
        return cls(path, tracks, (*dropped_items, *undecodable_tracks), file_scan.timeline, undecodable_tracks)


def read_reference_tracks(path: Path) -> tuple[Track, ...]:
    """Return the tracks of a file of reference or enrollment audio, and log a warning for each that is omitted."""
    audio_file = AudioFile.open(path)
    for description in audio_file.undecodable_tracks:
        logger.warning("%s: ignoring %s", path, description)
    return audio_file.tracks


def read_multichannel(path: Path) -> Floats:
    """Return the channels of all tracks as (samples, channels) at 16 kHz, zero-padded to the longest track.

    The file is decoded once, and validated as by `AudioFile.open`. A track without a decoder is an error.
    """
    file_scan = _scan_file(path, _resample_blocks)
    if file_scan.undecodable_tracks:
        raise AudioError(f"{path} cannot be read: it contains {file_scan.undecodable_tracks[0]}")
    track_audios = [scan.result.audio for scan in file_scan.track_scans]
    sample_count = max(map(len, track_audios))
    return np.hstack([pad_or_trim(audio, sample_count) for audio in track_audios])


def read_mono(path: Path) -> Floats:
    """Return the mean (samples,) of the channels of `read_multichannel`."""
    return np.asarray(read_multichannel(path).mean(axis=1))


def find_audio_files(path: Path) -> list[Path]:
    """Return the sorted, non-hidden audio and video files under `path`, or `[path]` if it is not a directory.

    Raises:
        AudioError: if the directory contains no such file at any depth.
    """
    if not path.is_dir():
        return [path]
    file_paths = [entry for entry in list_directory_entries(path) if is_audio_file(entry)]
    if not file_paths:
        raise AudioError(f"{path} contains no audio files")
    return file_paths


def _scan_file(path: Path, consume_blocks: BlockConsumer[ResultT]) -> FileScan[ResultT]:
    """Validate the file while passing each track's blocks to `consume_blocks`. Every error names `path`.

    libsndfile decodes the files that it can decode completely, and FFmpeg all others.
    """
    if not path.is_file():
        raise AudioError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    try:
        if not path.stat().st_size:
            raise AudioError("the file is empty")
        try:
            file_scan = FileScan([scan_with_sndfile(path, consume_blocks)])
        except UnsupportedBySndfileError as error:
            if not has_ffmpeg():
                raise AudioError(f"{error}. If the file is audio or video, it requires {FFMPEG_REQUIREMENT}") from error
            file_scan = scan_with_ffmpeg(path, consume_blocks)
        if not all(scan.result.sample_count for scan in file_scan.track_scans):
            raise AudioError("the file contains no samples")
    except (AudioError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise AudioError(f"{path} cannot be read: {reason}") from error
    return file_scan


def _complete_layout(path: Path, scan: TrackScan[SignalStats]) -> Encoding:
    """Return the encoding of `scan` with its channel layout, which libsndfile does not report."""
    encoding = scan.encoding
    if scan.stream_index is None and encoding.channel_count > 2 and not encoding.channel_layout and has_ffmpeg():
        return replace(encoding, channel_layout=read_channel_layout(path))
    return encoding


@dataclass(frozen=True)
class _ResampledTrack:
    sample_count: int  # before resampling
    audio: Floats  # (samples, channels) at 16 kHz


def _resample_blocks(blocks: Iterator[Floats], sample_rate: int, channel_count: int) -> _ResampledTrack:
    """Resample each block as it is decoded, so that the track is never in memory at its original rate."""
    needs_resampling = sample_rate != ENCODER_SAMPLE_RATE
    resampler = soxr.ResampleStream(sample_rate, ENCODER_SAMPLE_RATE, channel_count) if needs_resampling else None
    sample_count, output_blocks = 0, []
    for block in blocks:
        validate_samples(block)
        sample_count += len(block)
        output_blocks.append(resampler.resample_chunk(block) if resampler else block)
    empty_block = np.zeros((0, channel_count), np.float32)
    output_blocks.append(resampler.resample_chunk(empty_block, last=True) if resampler else empty_block)
    audio = np.concatenate(output_blocks)
    output_blocks.clear()  # Release them before the next copy.
    output_length = count_resampled_samples(sample_count, sample_rate, ENCODER_SAMPLE_RATE)
    return _ResampledTrack(sample_count, pad_or_trim(audio, output_length))
