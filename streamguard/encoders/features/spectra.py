"""Framing and power spectra, with backward passes that are several times faster on a CPU than autograd's."""

from typing import Any

import torch
from torch import Tensor


def frame_signal(signal: Tensor, frame_length: int, hop_length: int) -> Tensor:
    """Return `signal` (batch, samples) as frames (batch, frames, frame_length), without padding."""
    return _FrameSignal.apply(signal, frame_length, hop_length)  # type: ignore[no-any-return, no-untyped-call]


def compute_power_spectrum(frames: Tensor, fft_length: int) -> Tensor:
    """Return the squared FFT magnitudes of `frames` (..., frame_length) as (..., fft_length // 2 + 1)."""
    return _PowerSpectrum.apply(frames, fft_length)  # type: ignore[no-any-return, no-untyped-call]


class _FrameSignal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, signal: Tensor, frame_length: int, hop_length: int) -> Tensor:
        context.sample_count, context.hop_length = signal.shape[1], hop_length
        return signal.unfold(1, frame_length, hop_length)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Overlap-add the frame gradients, one hop-sized slice of all frames at a time."""
        batch_size, frame_count, _ = gradient.shape
        hops = gradient.new_zeros(batch_size, context.sample_count // context.hop_length + 1, context.hop_length)
        for offset, gradient_slice in enumerate(gradient.split(context.hop_length, dim=2)):
            hops[:, offset : offset + frame_count, : gradient_slice.shape[2]].add_(gradient_slice)
        return hops.flatten(1)[:, : context.sample_count], None, None


class _PowerSpectrum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, frames: Tensor, fft_length: int) -> Tensor:
        spectra: Tensor = torch.fft.rfft(frames, fft_length)
        context.save_for_backward(spectra)
        context.frame_length, context.fft_length = frames.shape[-1], fft_length
        return (spectra * spectra.conj()).real.contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        weighted_spectra = context.saved_tensors[0] * gradient
        # The inverse real FFT counts every bin twice except the DC and Nyquist bins.
        for bin_index in (0,) if context.fft_length % 2 else (0, -1):
            weighted_spectra[..., bin_index].mul_(2)
        frame_gradient = torch.fft.irfft(weighted_spectra, context.fft_length, norm="forward")
        return frame_gradient[..., : context.frame_length], None
