"""Packs the active speech of all chunks and mixes into one waveform, so that a step has no loop over chunks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.ndimage
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.differentiable_shaper import DifferentiableShaper
from streamguard.adversarial.losses.perceptual import (
    ANALYSIS_HOP_LENGTH,
    CONTEXT_LENGTH,
    ClipLevels,
    compute_energy_mask,
    measure_levels,
)
from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.vad import get_sample_indices
from streamguard.config.preset import ShapingConfig
from streamguard.runtime.torch_device import to_device


@dataclass(frozen=True)
class PackedMix:
    """The rows of the packed STFT that hold one mix of one chunk: its active frames, with context and padding."""

    state: ChunkState
    chunk_index: int
    mix_index: int
    first_row: int
    frame_indices: np.ndarray  # (rows,), sorted. Those outside the chunk are padding.

    def get_active_samples(self) -> np.ndarray:
        """Return the indices in the chunk of the mix's active samples."""
        vad_frames = np.flatnonzero(self.state.active_mask[self.mix_index])
        return get_sample_indices(vad_frames, self.state.signals.clean_mixes.shape[1])

    def locate_samples(self, sample_indices: np.ndarray) -> np.ndarray:
        """Convert indices of active samples in the chunk to indices in the packed waveform."""
        hop_length = self.state.stft.hop_length
        frame_indices, remainders = np.divmod(sample_indices, hop_length)
        rows = self.first_row + np.searchsorted(self.frame_indices, np.arange(len(self.state.gains_db)))
        return np.asarray(rows[frame_indices] * hop_length + remainders)

    def select_rows(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (stft_frames, ...) for each row, with zeros for padding."""
        rows = values.take(self.frame_indices, axis=0, mode="clip")
        rows[(self.frame_indices < 0) | (self.frame_indices >= len(values))] = 0
        return rows

    def select_samples(self, mixes: Floats) -> Floats:
        """Return this mix's part of the packed waveform of `mixes` (mixes, samples)."""
        hop_length = self.state.stft.hop_length
        hops = pad_or_trim(mixes[self.mix_index], len(self.state.gains_db) * hop_length).reshape(-1, hop_length)
        return self.select_rows(hops).ravel()


class PackedBatch:
    """The constant tensors for the current active speech of `states`. At least one chunk must have some.

    *Gains* are the chunks' `gains_db`, concatenated. *Rows* are frames of the packed STFT. *Analysis frames* are those
    of the perceptual loss.

    Attributes:
        clean: (1, samples), the shaper's output for zero gains.
        gain_mask: (gains, 1), 1 where active.
        gain_chunks, analysis_chunks: The chunk index of each gain and of each analysis frame.
        band_power: (gains, bands), 0 where not active.
        budget_weights, analysis_weights: (1, rows, 1) and (1, analysis_frames, 1). Each chunk's sum to its
            `quality_weight`.
    """

    def __init__(self, states: Sequence[ChunkState], shaping: ShapingConfig, device: torch.device) -> None:
        self.chunk_count, self.device = len(states), device
        self.mixes = _lay_out_mixes(states)
        stft, gain_counts = states[0].stft, [len(state.gains_db) for state in states]
        first_gains = np.cumsum([0, *gain_counts])
        frame_masks = [state.convert_to_frame_mask(state.active_mask) for state in states]
        gain_masks = [mask.any(axis=0) for mask in frame_masks]

        spectra = self._concatenate_rows(lambda mix: mix.select_rows(mix.state.signals.spectra[mix.mix_index]))
        bound = self._concatenate_rows(lambda mix: mix.select_rows(mix.state.signals.perturbation_bound))
        sample_count = (len(spectra) - 1) * stft.hop_length
        self.shaper = DifferentiableShaper(stft, shaping, spectra[None], bound[None], sample_count, device)
        self.clean = self.shaper(torch.zeros(1, device=device))

        row_chunks = self._concatenate_rows(lambda mix: np.full(len(mix.frame_indices), mix.chunk_index))
        row_gains = first_gains[row_chunks] + self._concatenate_rows(
            lambda mix: mix.frame_indices.clip(0, gain_counts[mix.chunk_index] - 1)
        )
        gain_mask = np.concatenate(gain_masks)[:, None]
        self.row_gains = to_device(row_gains, device)
        self.gain_mask = to_device(gain_mask.astype(np.float32), device)
        self.gain_chunks = to_device(np.arange(len(states)).repeat(gain_counts), device)
        row_band_power = self.shaper.compute_power()[0] @ self.shaper.band_matrix.T
        band_power = torch.zeros(len(gain_mask), shaping.bands, device=device)
        self.band_power = band_power.index_add_(0, self.row_gains, row_band_power) * self.gain_mask

        quality_weights = np.array([state.quality_weight for state in states])

        def normalize_weights(mask: np.ndarray, chunk_indices: np.ndarray) -> Tensor:
            scales = quality_weights / np.maximum(np.bincount(chunk_indices, mask, len(states)), 1)
            return to_device((mask * scales[chunk_indices]).astype(np.float32)[None, :, None], device)

        is_row_active = self._concatenate_rows(lambda mix: mix.select_rows(frame_masks[mix.chunk_index][mix.mix_index]))
        is_row_audible = self._concatenate_rows(lambda mix: mix.select_rows(_find_audible_frames(mix.state)))
        self.budget_weights = normalize_weights(is_row_active & is_row_audible, row_chunks)

        center_samples = np.arange(sample_count // ANALYSIS_HOP_LENGTH + 1) * ANALYSIS_HOP_LENGTH
        center_rows = np.minimum((center_samples + ANALYSIS_HOP_LENGTH // 2) // stft.hop_length, len(spectra) - 1)
        self.analysis_chunks = to_device(row_chunks[center_rows], device)
        self.analysis_weights = normalize_weights(is_row_active[center_rows], row_chunks[center_rows])
        row_levels = self._concatenate_rows(_measure_row_levels)
        self.levels = ClipLevels(*to_device(row_levels[center_rows].T[:, None, :, None].copy(), device))

    def pack_waveform(self, get_mixes: Callable[[ChunkState], Floats]) -> Tensor:
        """Return the packed waveform (samples,) of a signal (mixes, samples) that `get_mixes` gives for each chunk."""
        return to_device(self._concatenate_rows(lambda mix: mix.select_samples(get_mixes(mix.state))), self.device)

    def compute_perturbation(self, gains_db: Tensor) -> Tensor:
        """Convert `gains_db` (gains, bands) to the shaper's input (rows, fft_bins)."""
        return self.shaper.compute_perturbation(gains_db.index_select(0, self.row_gains))

    def sum_by_chunk(self, values: Tensor, chunk_indices: Tensor) -> Tensor:
        """Sum the rows of `values` (len(chunk_indices), ...) into (chunks, ...)."""
        return values.new_zeros(self.chunk_count, *values.shape[1:]).index_add_(0, chunk_indices, values)

    def _concatenate_rows(self, get_rows: Callable[[PackedMix], np.ndarray]) -> np.ndarray:
        return np.concatenate(list(map(get_rows, self.mixes)))


def _lay_out_mixes(states: Sequence[ChunkState]) -> list[PackedMix]:
    """Each mix starts on an analysis frame and is out of its neighbors' reach, so its loss is that of it alone."""
    hop_length = states[0].stft.hop_length
    context_count = math.ceil(CONTEXT_LENGTH / hop_length)
    row_alignment = math.lcm(hop_length, ANALYSIS_HOP_LENGTH) // hop_length
    mixes, row_count = [], 0
    for chunk_index, state in enumerate(states):
        for mix_index, frame_mask in enumerate(state.convert_to_frame_mask(state.active_mask)):
            if not frame_mask.any():
                continue
            is_packed = scipy.ndimage.maximum_filter1d(np.pad(frame_mask, context_count), 2 * context_count + 1)
            frame_indices = np.flatnonzero(is_packed) - context_count
            padding = len(is_packed) + np.arange(-len(frame_indices) % row_alignment)
            mixes.append(PackedMix(state, chunk_index, mix_index, row_count, np.append(frame_indices, padding)))
            row_count += len(mixes[-1].frame_indices)
    return mixes


def _find_audible_frames(state: ChunkState) -> np.ndarray:
    components = state.signals.spectra.view(np.float32)
    return compute_energy_mask(torch.from_numpy(np.einsum("mtk,mtk->t", components, components))).numpy()


def _measure_row_levels(mix: PackedMix) -> Floats:
    """Return the fields of the mix's `ClipLevels`, repeated as (rows, 2)."""
    levels = measure_levels(torch.from_numpy(mix.state.signals.shaper_mixes[mix.mix_index, None]))
    return np.tile(torch.stack(levels).flatten().numpy(), (len(mix.frame_indices), 1))
