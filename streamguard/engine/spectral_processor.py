"""Streaming STFT analysis and overlap-add synthesis, for blocks of any size."""

from abc import abstractmethod

import numpy as np
import scipy.fft
from numpy.typing import NDArray
from streamguard_kernels.jit import Floats
from streamguard_kernels.shaping import begin_block, end_block, overlap_add

from streamguard.config.preset import ShapingConfig
from streamguard.engine.processor import Processor
from streamguard.engine.stft import StftConfig, compute_stft_latency


class SpectralProcessor(Processor):
    """Base class of processors that modify STFT frames. The latency is one sample less than two hops."""

    def __init__(self, shaping: ShapingConfig) -> None:
        self._shaping = shaping

    @abstractmethod
    def _modify_spectra(self, spectra: NDArray[np.complex64]) -> None:
        """Modify the next frames' `spectra` (stft_frames, channels, fft_bins) in place."""

    def _prepare(self, sample_rate: int, max_frames: int, channels: int) -> None:
        self._stft = stft = StftConfig(sample_rate, self._shaping)
        self.latency_samples = compute_stft_latency(stft.hop_length)
        self._max_stft_frames = max_frames // stft.hop_length + 1
        self._input_buffer = np.zeros((stft.frame_length + max_frames, channels), np.float32)
        self._output_buffer = np.zeros((stft.hop_length + max_frames, channels), np.float32)
        self._frame_buffer = np.zeros((self._max_stft_frames, channels, stft.fft_length), np.float32)
        self._overlap_buffer = np.zeros((stft.hop_length, channels), np.float32)

    def reset(self) -> None:
        for buffer in (self._input_buffer, self._output_buffer, self._overlap_buffer):
            buffer[:] = 0
        self._pending_sample_count = 0  # Input samples of an incomplete hop.

    def _process(self, audio: Floats) -> Floats:
        stft, output = self._stft, np.empty_like(audio)
        lengths = stft.frame_length, stft.hop_length, self._pending_sample_count
        stft_frame_count, output_start = begin_block(audio, *lengths, self._input_buffer)
        if stft_frame_count:
            spectra = stft.transform_frames(self._input_buffer, self._frame_buffer[:stft_frame_count])
            self._modify_spectra(spectra)
            overlap_add(
                scipy.fft.irfft(spectra, stft.fft_length),
                stft.frame_length - 2 * stft.hop_length,
                stft.synthesis_window,
                self._overlap_buffer,
                self._output_buffer[output_start:],
            )
        self._pending_sample_count = end_block(*lengths, self._input_buffer, self._output_buffer, output)
        return output
