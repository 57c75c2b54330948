"""Encodes files with libsndfile."""

import io
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import quantize_samples
from streamguard.audio.channel_layouts import convert_layout_to_mask
from streamguard.audio.formats import INTEGER_BIT_DEPTHS
from streamguard.audio.sndfile_backend.iff import find_channel_mask_offset
from streamguard.audio.sndfile_backend.mpeg import MPEG_1_BIT_RATES_KBPS, MPEG_2_BIT_RATES_KBPS
from streamguard.audio.sndfile_backend.reader import LOSSY_SUBTYPE_CODECS, OGG_CHANNEL_INDICES
from streamguard.audio.track import BLOCK_LENGTH, Encoding, Track
from streamguard.audio.unread_bytes import map_file

_LOSSY_CODEC_SUBTYPES = {codec: subtype for subtype, codec in LOSSY_SUBTYPE_CODECS.items()}
_TAG_ATTRIBUTES = {  # tag key: attribute of SoundFile
    **{key: key for key in ("title", "artist", "album", "date", "comment", "genre", "copyright", "license")},
    "track": "tracknumber",
    "tracknumber": "tracknumber",
}
_MP3_BIT_RATES_KBPS = {  # by minimum sample rate
    32_000: MPEG_1_BIT_RATES_KBPS,
    16_000: MPEG_2_BIT_RATES_KBPS,
    0: MPEG_2_BIT_RATES_KBPS[:8],
}
_MIN_XING_FRAME_BYTES = 192
_MAX_WAV_BYTES = 0xFFFF0000
_MAX_WRITE_LENGTH = 8192  # in samples: one large write of Ogg crashes libsndfile
_MAX_TRIAL_BLOCK_COUNT = 12
_BISECTION_STEP_COUNTS = {"vorbis": 6, "opus": 8}  # The Opus scale is wider: it reaches 256 kbit/s.


def write_with_sndfile(
    path: Path,
    sndfile_format: str,
    encoding: Encoding,
    compression_level: float | None,
    blocks: Iterable[Floats],
    sample_count: int,
    tags: dict[str, str],
) -> None:
    """Encode `blocks` (samples, channels) to `path`.

    Args:
        compression_level: from `find_compression_level`.
        sample_count: the total length of `blocks`, which decides between WAV and RF64.
        tags: those that libsndfile does not support are omitted.

    Raises:
        OSError: if encoding or writing fails.
    """
    if sndfile_format == "WAV":
        sndfile_format = _select_wav_variant(encoding, sample_count)
    with io.FileIO(path, "w") as raw_file:
        try:
            _encode_blocks(raw_file.fileno(), sndfile_format, encoding, compression_level, blocks, tags)
        except soundfile.LibsndfileError as error:
            # libsndfile does not report errno. If the cause is a system error, this write raises it.
            raw_file.write(bytes(BLOCK_LENGTH))
            raise OSError(error.error_string) from error
        if encoding.channel_layout and sndfile_format in ("WAVEX", "RF64"):  # soundfile cannot set a layout.
            with map_file(path) as content:
                mask_offset = find_channel_mask_offset(content)
            if mask_offset:
                raw_file.seek(mask_offset)
                raw_file.write(convert_layout_to_mask(encoding.channel_layout).to_bytes(4, "little"))


def find_compression_level(encoding: Encoding, source: Track) -> float | None:
    """Return the compression level at which `source` has `encoding.bit_rate`, or None for a lossless encoding.

    libsndfile accepts no bit rate, only a level from 0 (the highest bit rate) to 1.
    """
    if not encoding.bit_rate:
        return None
    if encoding.codec == "mp3":
        supported_kbps = _get_mp3_bit_rates_kbps(encoding.sample_rate)
        min_kbps, max_kbps = supported_kbps[0], supported_kbps[-1]
        return max((max_kbps - _select_mp3_bit_rate_kbps(encoding) - 0.5) / (max_kbps - min_kbps), 0)

    # The bit rate of Vorbis and Opus depends on the signal, so bisect with in-memory encodes of evenly spaced blocks.
    block_stride = source.sample_count // BLOCK_LENGTH // _MAX_TRIAL_BLOCK_COUNT + 1
    trial_blocks = list(islice(source.read_blocks(), 0, None, block_stride))
    target_size = encoding.bit_rate / 8 * sum(map(len, trial_blocks)) / encoding.sample_rate
    min_level, max_level = 0.0, 1.0
    for _ in range(_BISECTION_STEP_COUNTS[encoding.codec]):
        level, buffer = (min_level + max_level) / 2, io.BytesIO()
        _encode_blocks(buffer, "OGG", encoding, level, trial_blocks, {})
        if buffer.getbuffer().nbytes > target_size:
            min_level = level
        else:
            max_level = level
    return (min_level + max_level) / 2


def _select_wav_variant(encoding: Encoding, sample_count: int) -> str:
    bit_depth = INTEGER_BIT_DEPTHS.get(encoding.subtype, 32 if encoding.subtype == "FLOAT" else 64)
    if sample_count * encoding.channel_count * bit_depth // 8 >= _MAX_WAV_BYTES:
        return "RF64"
    return "WAVEX" if encoding.channel_count > 2 else "WAV"  # WAVEX stores the channel layout.


def _encode_blocks(
    destination: int | io.BytesIO,
    sndfile_format: str,
    encoding: Encoding,
    compression_level: float | None,
    blocks: Iterable[Floats],
    tags: dict[str, str],
) -> None:
    subtype = _LOSSY_CODEC_SUBTYPES.get(encoding.codec, encoding.subtype)
    # Quantization also clips, without which µ-law and A-law samples wrap around above full scale.
    bit_depth = 16 if subtype in ("ULAW", "ALAW") else INTEGER_BIT_DEPTHS.get(subtype)
    channel_order: slice | np.ndarray = slice(None)
    if sndfile_format == "OGG" and encoding.channel_count in OGG_CHANNEL_INDICES:
        channel_order = np.argsort(OGG_CHANNEL_INDICES[encoding.channel_count])
    with soundfile.SoundFile(
        destination,
        "w",
        encoding.sample_rate,
        encoding.channel_count,
        subtype,
        format=sndfile_format,
        closefd=False,
        compression_level=compression_level,
        bitrate_mode=_select_mp3_bit_rate_mode(encoding) if sndfile_format == "MP3" else None,
    ) as file:
        _write_tags(file, tags)
        for block in blocks:
            for start in range(0, len(block), _MAX_WRITE_LENGTH):
                samples = block[start : start + _MAX_WRITE_LENGTH, channel_order]
                file.write(quantize_samples(samples, bit_depth) if bit_depth else samples)


def _write_tags(file: soundfile.SoundFile, tags: dict[str, str]) -> None:
    for key, value in tags.items():
        # libsndfile writes ID3 tags as Latin-1 and truncates ID3v1 tags, which would corrupt non-ASCII text.
        if key.lower() in _TAG_ATTRIBUTES and (file.format != "MP3" or value.isascii()):
            with suppress(soundfile.LibsndfileError, UnicodeError):  # Dropped tags are reported after writing.
                setattr(file, _TAG_ATTRIBUTES[key.lower()], value)


def _select_mp3_bit_rate_mode(encoding: Encoding) -> str:
    """Prefer a constant bit rate, which allows exact seeking, unless a frame is too small to declare the length."""
    frame_length = 1152 if encoding.sample_rate >= 32_000 else 576
    bytes_per_second = _select_mp3_bit_rate_kbps(encoding) * 125
    frame_size = bytes_per_second * frame_length / encoding.sample_rate
    return "CONSTANT" if frame_size >= _MIN_XING_FRAME_BYTES else "AVERAGE"


def _get_mp3_bit_rates_kbps(sample_rate: int) -> tuple[int, ...]:
    return next(kbps for min_sample_rate, kbps in _MP3_BIT_RATES_KBPS.items() if sample_rate >= min_sample_rate)


def _select_mp3_bit_rate_kbps(encoding: Encoding) -> int:
    """Return the bit rate nearest to `encoding.bit_rate` that MP3 supports at `encoding.sample_rate`."""
    requested_bit_rate = encoding.bit_rate or 0
    return min(_get_mp3_bit_rates_kbps(encoding.sample_rate), key=lambda kbps: abs(1000 * kbps - requested_bit_rate))
