"""Channels: the processing that speech may undergo before an encoder or a cloner receives it.

All waveforms are mono at 16 kHz. Every transform preserves the length and the time alignment.
"""

import io
from collections.abc import Callable

import numpy as np
import scipy.signal
from streamguard_kernels.jit import Floats

from streamguard.audio.arrays import pad_or_trim, resample
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.engine.limiter import Limiter
from streamguard.engine.processor import render
from streamguard.scoring.quality import compute_loudness_lufs

_EXCERPT_COUNT, _EXCERPT_LENGTH = 5, 3 * ENCODER_SAMPLE_RATE
_RNNOISE_SAMPLE_RATE, _RNNOISE_FRAME_LENGTH, _RNNOISE_LATENCY_SAMPLES = 48_000, 480, 960
_INT16_SCALE = 32768


def apply_codec(speech: Floats, container: str, codec: str, sample_rate: int, bit_rate: int) -> Floats:
    """Encode `speech` with FFmpeg's `codec` in `container`, at `sample_rate` Hz and `bit_rate` bit/s, and decode it."""
    import av

    encoded = io.BytesIO()
    with av.open(encoded, "w", format=container) as output:
        stream = output.add_stream(codec, rate=sample_rate, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        samples = np.clip(resample(speech, ENCODER_SAMPLE_RATE, sample_rate), -1, 1)
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = sample_rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(io.BytesIO(encoded.getvalue()), "r") as source:
        frames = list(source.decode(audio=0))
    decoded = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    scaled = decoded / _INT16_SCALE if decoded.dtype == np.int16 else decoded
    return pad_or_trim(resample(scaled.astype(np.float32), frames[0].sample_rate, ENCODER_SAMPLE_RATE), len(speech))


def apply_opus(speech: Floats, bit_rate: int = 32_000) -> Floats:
    """Encode and decode with Opus at `bit_rate` bit/s."""
    return apply_codec(speech, "ogg", "libopus", ENCODER_SAMPLE_RATE, bit_rate)


def apply_mp3(speech: Floats) -> Floats:
    """Encode and decode with MP3 at 64 kbit/s."""
    return apply_codec(speech, "mp3", "libmp3lame", 44_100, 64_000)


def simulate_phone(speech: Floats) -> Floats:
    """Encode and decode with G.711 mu-law at 8 kHz."""
    return apply_codec(speech, "wav", "pcm_mulaw", 8_000, 64_000)


def apply_rnnoise(speech: Floats) -> Floats:
    """Suppress noise with RNNoise, and compensate its latency."""
    from pyrnnoise import rnnoise

    upsampled = np.clip(resample(speech, ENCODER_SAMPLE_RATE, _RNNOISE_SAMPLE_RATE), -1, 1)
    frame_count = len(upsampled) // _RNNOISE_FRAME_LENGTH + 3  # The partial frame, and two that flush the latency.
    frames = pad_or_trim(upsampled, frame_count * _RNNOISE_FRAME_LENGTH).reshape(-1, _RNNOISE_FRAME_LENGTH)
    state = rnnoise.create()
    denoised = np.concatenate([rnnoise.process_mono_frame(state, frame)[0] for frame in frames])
    rnnoise.destroy(state)
    compensated = (denoised[_RNNOISE_LATENCY_SAMPLES:] / _INT16_SCALE).astype(np.float32)
    return pad_or_trim(resample(compensated, _RNNOISE_SAMPLE_RATE, ENCODER_SAMPLE_RATE), len(speech))


def simulate_call(speech: Floats) -> Floats:
    """Simulate a VoIP call: RNNoise, then Opus at 16 kbit/s."""
    return apply_opus(apply_rnnoise(speech), 16_000)


def apply_mastering(speech: Floats) -> Floats:
    """Apply 3:1 compression above the integrated loudness, normalization to -16 LUFS, a -1 dBFS limiter and AAC."""
    smoothing = np.exp(-1 / (0.02 * ENCODER_SAMPLE_RATE))
    level_db = 10 * np.log10(scipy.signal.lfilter([1 - smoothing], [1, -smoothing], speech**2) + 1e-12)
    overshoot_db = np.maximum(level_db - compute_loudness_lufs(speech), 0)
    compressed = speech * 10 ** (-overshoot_db * (2 / 3) / 20)
    makeup_gain_db = -16 - compute_loudness_lufs(compressed)
    normalized = (compressed * 10 ** (makeup_gain_db / 20)).astype(np.float32)
    limited = render(Limiter(10 ** (-1 / 20), look_ahead_ms=5), normalized[:, None], ENCODER_SAMPLE_RATE)[:, 0]
    return apply_codec(limited, "ipod", "aac", 44_100, 128_000)


def apply_vocoder(speech: Floats) -> Floats:
    """Resynthesize `speech` from 80 log mels by Griffin-Lim."""
    import torch

    from streamguard.encoders.conv_bank.config import MelConfig
    from streamguard.encoders.features.log_mel import LogMel
    from streamguard.research.conversion.vocoder import invert_mels

    front_end = LogMel(MelConfig(rms=None, floor=1e-10))
    mels = front_end(torch.from_numpy(speech)[None])[0]
    return pad_or_trim(invert_mels(front_end, mels), len(speech))


def restore_spectrum(speech: Floats, clean: Floats) -> Floats:
    """Apply the static third-octave EQ that gives `speech` the long-term spectrum of `clean`, of equal length."""
    frequency_hz = np.fft.rfftfreq(len(speech), 1 / ENCODER_SAMPLE_RATE)
    band_indices = np.round(3 * np.log2(np.maximum(frequency_hz, 50) / 50)).astype(int)
    spectrum = np.fft.rfft(speech)
    target_power = np.bincount(band_indices, np.abs(np.fft.rfft(clean)) ** 2) + 1e-20
    actual_power = np.bincount(band_indices, np.abs(spectrum) ** 2) + 1e-20
    band_gains = np.sqrt(target_power / actual_power)
    return np.fft.irfft(spectrum * band_gains[band_indices], len(speech)).astype(np.float32)


def sample_excerpts(speech: Floats, seed: int) -> list[Floats]:
    """Return five excerpts of up to 3 s, at random offsets."""
    max_start = max(len(speech) - _EXCERPT_LENGTH, 0)
    starts = np.random.default_rng(seed).integers(max_start + 1, size=_EXCERPT_COUNT)
    return [speech[start : start + _EXCERPT_LENGTH] for start in starts]


# The channels that are a function of a single clip, by `--channel` name.
TRANSFORMS: dict[str, Callable[[Floats], Floats]] = {
    "direct": lambda speech: speech,
    "opus": apply_opus,
    "mp3": apply_mp3,
    "master": apply_mastering,
    "call": simulate_call,
    "phone": simulate_phone,
    "vocoder": apply_vocoder,
}
