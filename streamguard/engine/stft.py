"""The shaper's short-time Fourier transform and mel-spaced bands, at one sample rate.

The formulas are subroutines, because the plug-in evaluates them too.
"""

import math

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from streamguard_kernels.jit import Elementwise, Floats, Ints, subroutine
from streamguard_kernels.shaping import extract_windowed_frames

from streamguard.config.preset import ShapingConfig
from streamguard.engine.filter_design import hz_to_mel, mel_to_hz

FRAME_MS = 32
_FFT_LENGTH_MULTIPLE = 2**13 * 3**8 * 5**5  # An FFT length divides this, and so has no larger prime factor.
_MIN_BAND_HZ = 60
_MAX_BAND_HZ = 8_000  # The Nyquist frequency of the speaker encoders.
_MAX_SHAPED_HZ = 9_000  # Gains fade to 0 dB between _MAX_BAND_HZ and this frequency.
_MIN_BAND_MEL = float(hz_to_mel(_MIN_BAND_HZ))
_BAND_RANGE_MEL = float(hz_to_mel(_MAX_BAND_HZ)) - _MIN_BAND_MEL


class StftConfig:
    """Windows, lengths and band tables of a low-latency STFT with asymmetric windows.

    Frame `t` ends with sample `(t + 1) * hop_length - 1`, and only its last two hops are resynthesized.
    Bins are about 31 Hz wide at every sample rate, so gains and thresholds transfer between rates.

    Attributes:
        frequency_hz: (bin_count,), the frequencies of the bins that are shaped, which are the FFT's lowest.
        band_hz: (band_count,), the center frequencies of the bands.
        lower_band_indices: (bin_count,), the band below each bin.
        band_weights: (bin_count, 2), the interpolation weights of that band and the next.
        full_scale_power: The peak spectral power of a full-scale sine.
    """

    def __init__(self, sample_rate: int, shaping: ShapingConfig) -> None:
        self.sample_rate = sample_rate
        self.hop_length, self.frame_length, self.fft_length, self.bin_count = compute_stft_lengths(
            sample_rate, shaping.hop_ms
        )
        lengths = self.frame_length, self.hop_length
        self.analysis_window: Floats = compute_analysis_window(np.arange(self.frame_length), *lengths).astype(
            np.float32
        )
        self.synthesis_window: Floats = compute_synthesis_window(np.arange(2 * self.hop_length), *lengths).astype(
            np.float32
        )
        self.full_scale_power = compute_full_scale_power(*lengths)

        self.frequency_hz = np.fft.rfftfreq(self.fft_length, 1 / sample_rate)[: self.bin_count]
        self.band_count = shaping.bands
        self.band_hz: np.ndarray = _compute_band_hz(np.arange(self.band_count), self.band_count)
        lower_indices, *weights = compute_band_interpolation(self.frequency_hz, self.band_count)
        self.lower_band_indices: Ints = lower_indices.astype(np.int64)
        self.band_weights: Floats = np.stack(weights, axis=1).astype(np.float32)

    def make_band_matrix(self) -> Floats:
        """Return the (band_count, bin_count) matrix that interpolates band gains to bins."""
        matrix = np.zeros((self.band_count, self.bin_count), np.float32)
        for offset in (0, 1):
            matrix[self.lower_band_indices + offset, np.arange(self.bin_count)] = self.band_weights[:, offset]
        return matrix

    def count_frames(self, sample_count: int) -> int:
        """Return the number of STFT frames that contribute to the output for a clip of `sample_count` samples."""
        return math.ceil(sample_count / self.hop_length) + 1

    def transform_frames(self, audio: Floats, frame_buffer: Floats) -> NDArray[np.complex64]:
        """Return the spectra of the first `len(frame_buffer)` frames of `audio` (samples, channels).

        Args:
            frame_buffer: Scratch memory (stft_frames, channels, fft_length).
        """
        extract_windowed_frames(audio, self.analysis_window, self.hop_length, frame_buffer)
        return np.asarray(scipy.fft.rfft(frame_buffer))

    def compute_spectra(self, audio: Floats) -> NDArray[np.complex64]:
        """Return the STFT (stft_frames, channels, fft_bins) of a clip (samples, channels), framed as by the shaper."""
        stft_frame_count = self.count_frames(len(audio))
        padding = (self.frame_length - self.hop_length, stft_frame_count * self.hop_length - len(audio))
        padded = np.ascontiguousarray(np.pad(audio, (padding, (0, 0))))
        frame_buffer = np.zeros((stft_frame_count, audio.shape[1], self.fft_length), np.float32)
        return self.transform_frames(padded, frame_buffer)


@subroutine
def compute_stft_lengths(sample_rate: int, hop_ms: float) -> tuple[int, int, int, int]:
    """Return the hop length, the frame length, the FFT length and the number of shaped bins."""
    hop_length = round(sample_rate * hop_ms / 1000)
    frame_length = round(hop_length * FRAME_MS / hop_ms)
    fft_length = frame_length + frame_length % 2
    while _FFT_LENGTH_MULTIPLE % fft_length:
        fft_length += 2
    bin_count = min(math.ceil(_MAX_SHAPED_HZ * fft_length / sample_rate), fft_length // 2 + 1)
    return hop_length, frame_length, fft_length, bin_count


@subroutine
def compute_stft_latency(hop_length: int) -> int:
    """Return the delay of analysis and synthesis, in samples."""
    return 2 * hop_length - 1


@subroutine
def compute_analysis_window(index: Elementwise, frame_length: int, hop_length: int) -> Elementwise:
    """Return the analysis window at `index`: a quarter sine that rises, then one that falls over the last hop."""
    rise_length, position = frame_length - hop_length, index + 0.5
    phase = np.minimum(position, rise_length) / rise_length + np.maximum(position - rise_length, 0.0) / hop_length
    return np.sin(np.pi / 2 * phase)


@subroutine
def compute_synthesis_window(index: Elementwise, frame_length: int, hop_length: int) -> Elementwise:
    """Return the synthesis window at `index` in a frame's last two hops. The two windows multiply to a Hann window."""
    hann_window = np.sin(np.pi / 2 * (index + 0.5) / hop_length) ** 2
    return hann_window / compute_analysis_window(frame_length - 2 * hop_length + index, frame_length, hop_length)


@subroutine
def compute_full_scale_power(frame_length: int, hop_length: int) -> float:
    """Return the peak spectral power of a full-scale sine."""
    # The midpoint samples of a quarter sine of length n sum to 1 / (2 sin(pi / 4n)).
    window_sum = 0.5 / math.sin(math.pi / 4 / (frame_length - hop_length)) + 0.5 / math.sin(math.pi / 4 / hop_length)
    return (window_sum / 2) ** 2


@subroutine
def _compute_band_hz(band_index: Elementwise, band_count: int) -> Elementwise:
    return mel_to_hz(_MIN_BAND_MEL + _BAND_RANGE_MEL * band_index / (band_count - 1))


@subroutine
def compute_band_interpolation(
    frequency_hz: Elementwise, band_count: int
) -> tuple[Elementwise, Elementwise, Elementwise]:
    """Return the index of the band below `frequency_hz`, as a float, and the weights of that band and the next."""
    position = (hz_to_mel(frequency_hz) - _MIN_BAND_MEL) / _BAND_RANGE_MEL * (band_count - 1)
    lower_index = np.minimum(np.maximum(np.floor(position), 0.0), band_count - 2.0)
    lower_hz, upper_hz = _compute_band_hz(lower_index, band_count), _compute_band_hz(lower_index + 1, band_count)
    upper_weight = np.minimum(np.maximum((frequency_hz - lower_hz) / (upper_hz - lower_hz), 0.0), 1.0)
    fade = np.minimum((_MAX_SHAPED_HZ - frequency_hz) / (_MAX_SHAPED_HZ - _MAX_BAND_HZ), 1.0)
    return lower_index, (1 - upper_weight) * fade, upper_weight * fade
