"""Selects the container from an output's suffix, and the supported encoding that is closest to the source's."""

from dataclasses import dataclass, replace
from pathlib import Path

import soundfile

from streamguard.audio.ffmpeg_backend.container import FFMPEG_REQUIREMENT, has_ffmpeg
from streamguard.audio.track import Encoding
from streamguard.errors import AudioError, UsageError


@dataclass(frozen=True)
class Container:
    """A file format that can be written."""

    muxer: str  # FFmpeg's format name
    codecs: tuple[str, ...]  # The first is the default, for a source whose codec is not listed.
    sndfile_format: str | None = None  # libsndfile's format name, or None if FFmpeg encodes the audio
    supports_video: bool = False


_QUICKTIME_CODECS = ("aac", "alac", "ac3", "eac3")
_AIFF = Container("aiff", ("pcm",), "AIFF")
_OGG = Container("ogg", ("vorbis", "opus"), "OGG")
_M4A = Container("mp4", _QUICKTIME_CODECS[:3])
_MP4 = Container("mp4", (*_QUICKTIME_CODECS, "mp3", "opus", "flac"), supports_video=True)
_MATROSKA = Container("matroska", (*_MP4.codecs, "pcm"), supports_video=True)
CONTAINERS = {
    ".wav": Container("wav", ("pcm",), "WAV"),
    ".flac": Container("flac", ("flac",), "FLAC"),
    ".aif": _AIFF,
    ".aiff": _AIFF,
    ".mp3": Container("mp3", ("mp3",), "MP3"),
    ".ogg": _OGG,
    ".oga": _OGG,
    ".opus": Container("opus", ("opus",), "OGG"),
    ".m4a": _M4A,
    ".m4b": _M4A,
    ".mp4": _MP4,
    ".m4v": _MP4,
    ".mov": Container("mov", (*_QUICKTIME_CODECS, "mp3", "pcm"), supports_video=True),
    ".mkv": _MATROSKA,
    ".mka": _MATROSKA,
    ".webm": Container("webm", ("opus",), supports_video=True),
    ".wmv": Container("asf", ("wmav2", "ac3"), supports_video=True),
}
VIDEO_SUFFIXES = (".mkv", ".mov", ".wmv")  # in order of preference, for a video that needs another format
READ_ONLY_SUFFIXES = {  # input suffix: default output suffix
    ".aifc": ".aiff",
    ".au": ".wav",
    ".w64": ".wav",
    ".caf": ".flac",
    ".amr": ".flac",
    ".wma": ".flac",
    ".aac": ".m4a",
    ".3gp": ".mp4",
    ".avi": ".mkv",
}

INTEGER_BIT_DEPTHS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_16": 16, "PCM_24": 24, "PCM_32": 32}
_FFMPEG_SUBTYPES = ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
_SNDFILE_SUBTYPES = ("ULAW", "ALAW", "PCM_S8", "PCM_U8", *_FFMPEG_SUBTYPES)
_COMMON_SAMPLE_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)


@dataclass(frozen=True)
class _LossyCodec:
    default_bit_rate: int  # in bit/s per channel, for a lossless source
    max_bit_rate: int  # in bit/s per channel
    sample_rates: tuple[int, ...] = ()  # empty if any is supported
    max_channel_count: int = 8
    min_bit_rate: int = 0  # in bit/s, below which the encoder does not open


_LOSSY_CODECS = {
    "mp3": _LossyCodec(96_000, 320_000, _COMMON_SAMPLE_RATES, 2),
    "aac": _LossyCodec(96_000, 320_000, (*_COMMON_SAMPLE_RATES, 64_000, 88_200, 96_000)),
    "opus": _LossyCodec(64_000, 256_000, (8000, 12_000, 16_000, 24_000, 48_000)),
    "wmav2": _LossyCodec(96_000, 160_000, _COMMON_SAMPLE_RATES, 2, min_bit_rate=24_000),
    "vorbis": _LossyCodec(96_000, 320_000),
    "ac3": _LossyCodec(96_000, 320_000, _COMMON_SAMPLE_RATES[-3:], 6),
    "eac3": _LossyCodec(96_000, 320_000, _COMMON_SAMPLE_RATES[-3:], 6),
}


def get_container(output_path: Path) -> Container:
    """Return the container for the suffix of `output_path`. Raise `UsageError` if that format cannot be written."""
    container = CONTAINERS.get(output_path.suffix.lower())
    if container is None:
        raise UsageError(f"{output_path}: the -o path must end in one of {', '.join(CONTAINERS)}")
    return container


def get_writable_path(path: Path) -> Path:
    """Return `path` with the suffix of a format that can be written. An unknown suffix gets ".flac" appended."""
    suffix = path.suffix.lower()
    if suffix in CONTAINERS:
        return path
    if suffix in READ_ONLY_SUFFIXES:
        return path.with_suffix(READ_ONLY_SUFFIXES[suffix])
    return path.with_name(f"{path.name}.flac")


def select_encoding(source: Encoding, container: Container, bit_rate: int | None) -> Encoding:
    """Return the encoding in `container` that is closest to `source`.

    Args:
        bit_rate: in bit/s, for a lossy codec. None selects the source's, or else the codec's default.

    Raises:
        AudioError: if `container` needs PyAV and that is missing, or the codec does not support the channel count.
    """
    if not (container.sndfile_format or has_ffmpeg()):
        raise AudioError(f"writing the {container.muxer} format requires {FFMPEG_REQUIREMENT}")
    codecs = [
        codec
        for codec in container.codecs
        if codec not in _LOSSY_CODECS or source.channel_count <= _LOSSY_CODECS[codec].max_channel_count
    ] or [container.codecs[0]]
    codec = source.codec if source.codec in codecs else codecs[0]
    if codec in _LOSSY_CODECS:
        return _select_lossy_encoding(source, container, codec, bit_rate)
    subtype = _select_subtype(source.subtype, _list_supported_subtypes(container, codec))
    return replace(source, codec=codec, subtype=subtype, bit_rate=None)


def _select_lossy_encoding(source: Encoding, container: Container, codec: str, bit_rate: int | None) -> Encoding:
    limits, channel_count = _LOSSY_CODECS[codec], source.channel_count
    if channel_count > limits.max_channel_count:
        raise AudioError(f"{codec} supports at most {limits.max_channel_count} channels, got {channel_count}")
    sample_rates = limits.sample_rates or (source.sample_rate,)
    if codec == "opus" and not container.sndfile_format:  # Outside Ogg, Opus is always decoded at 48 kHz.
        sample_rates = (48_000,)
    sample_rate = next((rate for rate in sample_rates if rate >= source.sample_rate), sample_rates[-1])
    requested_bit_rate = bit_rate or source.bit_rate or limits.default_bit_rate * channel_count
    max_bit_rate = limits.max_bit_rate * channel_count
    output_bit_rate = max(min(requested_bit_rate, max_bit_rate), limits.min_bit_rate)
    return Encoding(codec, sample_rate, channel_count, bit_rate=output_bit_rate, channel_layout=source.channel_layout)


def _list_supported_subtypes(container: Container, codec: str) -> list[str]:
    if container.sndfile_format:
        return [subtype for subtype in _SNDFILE_SUBTYPES if soundfile.check_format(container.sndfile_format, subtype)]
    # FFmpeg's FLAC and ALAC encoders support 16 and 24 bits, and its PCM encoders the same subtypes as AIFF.
    equivalent_format = "AIFF" if codec == "pcm" else "FLAC"
    return [subtype for subtype in _FFMPEG_SUBTYPES if soundfile.check_format(equivalent_format, subtype)]


def _select_subtype(source_subtype: str, supported_subtypes: list[str]) -> str:
    """Return `source_subtype` if it is supported, or else the smallest integer subtype that loses no bits."""
    if source_subtype in supported_subtypes:
        return source_subtype
    if source_subtype in ("FLOAT", "DOUBLE"):
        bit_depth = 64
    elif source_subtype.startswith("ALAC_"):
        bit_depth = 24
    else:
        bit_depth = INTEGER_BIT_DEPTHS.get(source_subtype, 16)
    candidates = (subtype for subtype in supported_subtypes if INTEGER_BIT_DEPTHS.get(subtype, 0) >= bit_depth)
    return next(candidates, "PCM_24")


def list_encoding_changes(source: Encoding, output: Encoding) -> list[str]:
    """Return the properties of `source` that `output` does not preserve, as released `not_kept` texts."""
    changes = []
    if output.sample_rate != source.sample_rate:
        changes.append(f"the sample rate ({source.sample_rate} Hz became {output.sample_rate})")
    is_lossless = not (source.bit_rate or output.bit_rate)
    if is_lossless and output.subtype != source.subtype:
        changes.append(f"the sample format ({source.subtype} became {output.subtype})")
    return changes


def list_layout_changes(source: Encoding, output: Encoding) -> list[str]:
    """Return the `not_kept` text for a channel layout that `output`, as read from the written file, lacks."""
    if source.channel_layout in ("", output.channel_layout):
        return []
    return [f"the channel layout ({source.channel_layout} became {output.channel_layout or 'unspecified'})"]
