"""Samples the windows that one encoder embeds in an optimization step, and scores their embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch
from streamguard_kernels.jit import Floats
from torch import Tensor

from streamguard.adversarial.chunk_state import ChunkState
from streamguard.adversarial.losses.speaker import compute_hinge_loss
from streamguard.adversarial.losses.speaker_subspace import compute_subspace_offsets
from streamguard.adversarial.packed_batch import PackedMix
from streamguard.adversarial.transforms.eot import EOT_VALUE_COUNT
from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.preprocessing import WEBRTC_FRAME_LENGTH, apply_agc, compute_webrtc_vad_mask
from streamguard.audio.vad import VAD_FRAME_LENGTH
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.runtime.torch_device import to_device
from streamguard.scoring.reference import SegmentEmbeddings

_PHASE_STRIDE = 0.382  # The golden section, so that the window boundaries of any few steps are spread evenly.


def select_untrimmed_samples(waveform: Floats, sample_indices: np.ndarray, encoder: Encoder) -> np.ndarray:
    """Return those of `sample_indices` into `waveform` (mono, 16 kHz) that `encoder`'s silence trimming keeps.

    If it keeps a third of them or fewer, all are returned.
    """
    if not encoder.config.trims_silence:
        return sample_indices
    vad_mask = compute_webrtc_vad_mask(apply_agc(waveform))
    sample_mask = pad_or_trim(vad_mask.repeat(WEBRTC_FRAME_LENGTH), len(waveform))
    untrimmed_indices = sample_indices[sample_mask[sample_indices]]
    return untrimmed_indices if 3 * len(untrimmed_indices) > len(sample_indices) else sample_indices


class WindowBatch(NamedTuple):
    """The random inputs of one step, for the windows of all chunks. Their shapes are the same in every step."""

    starts: Tensor  # (windows, 1), among the active samples of the window's chunk
    segment_indices: Tensor  # (windows,), the anchor segment of the window's center, counted over all chunks
    has_offset: Tensor  # (windows, 1), 1 for the alternative restoration
    eot_values: Tensor  # (windows, EOT_VALUE_COUNT)
    encoder_values: Tensor  # (windows, *encoder_values_shape)


@dataclass
class _ChunkWindows:
    state: ChunkState
    packed_indices: np.ndarray  # of each active sample, in the packed waveform
    vad_indices: np.ndarray  # of each active sample, in the flattened (mixes, vad_frames)
    segment_indices: np.ndarray  # the anchor segment of each of the flattened (mixes, vad_frames), over all chunks
    starts: np.ndarray  # of the windows in the latest step


class WindowSampler:
    """Tiles each chunk's active speech with windows. A tiling starts at a random sample and wraps around the end.

    Args:
        encoder: Determines the window length, the silence trimming and the score normalization.
        mixes: The active speech to tile, in the order of the batch.
        device: Where the tensors are allocated.
        references: For each chunk, the embeddings to score against.
        subspace_weight: Scales the speaker subspace offsets. 0 disables them.
        encoder_values_shape: The shape of the uniform random values that the encoder takes for each window.

    Attributes:
        window_chunks: (windows,), the chunk index of each window.
        latest_embeddings: (windows, size), unit vectors that the caller updates after each step. Initially 0.
    """

    def __init__(
        self,
        encoder: Encoder,
        mixes: Sequence[PackedMix],
        device: torch.device,
        references: Sequence[SegmentEmbeddings],
        subspace_weight: float,
        encoder_values_shape: tuple[int, ...] = (0,),
    ) -> None:
        self._encoder, self._encoder_values_shape = encoder, encoder_values_shape
        self._device = device
        self._window_length = round(encoder.config.window_s * ENCODER_SAMPLE_RATE)
        first_segments = np.cumsum([0, *(len(reference.embeddings) for reference in references)])
        mixes_by_chunk = {index: list(group) for index, group in groupby(mixes, lambda mix: mix.chunk_index)}
        self._chunks = [self._index_chunk(group, first_segments[index]) for index, group in mixes_by_chunk.items()]

        window_counts = [len(chunk.starts) for chunk in self._chunks]
        active_counts = np.array([len(chunk.packed_indices) for chunk in self._chunks])
        self.window_chunks = to_device(np.repeat(list(mixes_by_chunk), window_counts), device)
        self._active_counts = to_device(active_counts.repeat(window_counts)[:, None], device)
        self._first_positions = to_device(
            (active_counts.cumsum() - active_counts).repeat(window_counts)[:, None], device
        )
        self._packed_indices = to_device(np.concatenate([chunk.packed_indices for chunk in self._chunks]), device)

        centroids = np.concatenate([reference.centroids for reference in references])
        anchor_embeddings = l2_normalize(np.concatenate([reference.embeddings for reference in references]) + centroids)
        same_speaker = scipy.linalg.block_diag(*(reference.same_speaker for reference in references))
        self._anchor_embeddings = to_device(anchor_embeddings, device)
        self._speaker_centroids = to_device(centroids, device)
        self._same_speaker = to_device(same_speaker.astype(np.float32), device)
        self.latest_embeddings = torch.zeros(sum(window_counts), centroids.shape[1], device=device)
        self._subspace_offsets: Tensor | None = None
        if subspace_weight:
            offsets = compute_subspace_offsets(encoder.weights_digest, np.stack([anchor_embeddings, centroids]))
            self._subspace_offsets = to_device(subspace_weight * offsets, device)

    def draw_windows(self, step_index: int) -> WindowBatch:
        """Draw the next step's random values on the host, and copy them to the device."""
        fields = zip(*(self._draw_chunk_windows(chunk, step_index) for chunk in self._chunks), strict=True)
        return WindowBatch(*(to_device(np.concatenate(arrays), self._device) for arrays in fields))

    def cut_windows(self, windows: WindowBatch, waveform: Tensor, offset: Tensor | None) -> Tensor:
        """Return (windows, samples) from the packed `waveform` (samples,), plus `offset` in every other window."""
        positions = (windows.starts + torch.arange(self._window_length, device=self._device)) % self._active_counts
        indices = self._packed_indices.index_select(0, (self._first_positions + positions).flatten())
        samples = waveform.index_select(0, indices).view_as(positions)
        if offset is None:
            return samples
        return samples + windows.has_offset * offset.index_select(0, indices).view_as(positions)

    def compute_loss(
        self, windows: WindowBatch, rows: slice, embeddings: Tensor, target_score: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the summed hinge loss, adaptive weights and pooled cosines of the unit `embeddings` of `rows`.

        The rest of each pool is from the previous step, so a window's gradient does not depend on its micro-batch.
        """
        indices = windows.segment_indices[rows]
        same_speaker = self._same_speaker[indices][:, windows.segment_indices]
        # A window is in the pool of every window of its speaker, and gets a gradient from each.
        pools = embeddings.detach() + same_speaker.sum(dim=1, keepdim=True) * (embeddings - embeddings.detach())
        pools = pools + same_speaker @ self.latest_embeddings - self.latest_embeddings[rows]
        loss, weights = compute_hinge_loss(
            embeddings,
            pools,
            self._anchor_embeddings[indices],
            self._speaker_centroids[indices],
            self._encoder.calibration,
            target_score,
            None if self._subspace_offsets is None else self._subspace_offsets[:, indices],
        )
        pooled_cosines = torch.cosine_similarity(pools.detach(), self._speaker_centroids[indices])
        return len(embeddings) * loss, weights, pooled_cosines

    def estimate_segments(self) -> None:
        """Update each chunk's `output_embeddings` from `latest_embeddings`.

        A segment's estimate is the mean of the windows, weighted by their overlap with it.
        """
        boundaries = np.cumsum([len(chunk.starts) for chunk in self._chunks])[:-1]
        chunk_embeddings = np.split(self.latest_embeddings.cpu().numpy(), boundaries)
        for chunk, window_embeddings in zip(self._chunks, chunk_embeddings, strict=True):
            segmentation = chunk.state.reference.segmentation
            positions = chunk.starts[:, None] + np.arange(0, self._window_length, VAD_FRAME_LENGTH)
            membership = np.zeros((len(segmentation.segments), *segmentation.vad_mask.shape), bool)
            for row, segment in zip(membership, segmentation.segments, strict=True):
                row[segment.mix_index, segment.frame_indices] = True
            overlaps = membership.reshape(len(membership), -1)[:, chunk.vad_indices.take(positions, mode="wrap")]
            is_active = ~(membership & ~chunk.state.active_mask).any(axis=(1, 2))
            is_estimated = is_active & overlaps.any(axis=(1, 2))
            estimates = l2_normalize(overlaps[is_estimated].sum(axis=2) @ window_embeddings)
            chunk.state.output_embeddings[self._encoder][is_estimated] = estimates[:, None]

    def _index_chunk(self, mixes: list[PackedMix], first_segment: int) -> _ChunkWindows:
        state = mixes[0].state
        nearest_segments = state.reference.segmentation.find_nearest_segments()
        packed_indices, vad_indices = [], []
        for mix in mixes:
            waveform = state.signals.shaper_mixes[mix.mix_index]
            sample_indices = select_untrimmed_samples(waveform, mix.get_active_samples(), self._encoder)
            frame_indices = mix.mix_index * nearest_segments.shape[1] + sample_indices // VAD_FRAME_LENGTH
            # Keeps speech of one level in the same windows.
            order = np.argsort(nearest_segments.take(frame_indices), kind="stable")
            packed_indices.append(mix.locate_samples(sample_indices[order]))
            vad_indices.append(frame_indices[order])
        window_count = max(round(sum(map(len, packed_indices)) / self._window_length + 0.2), 1)
        return _ChunkWindows(
            state,
            np.concatenate(packed_indices),
            np.concatenate(vad_indices),
            first_segment + state.anchor_segments.get(self._encoder, nearest_segments).ravel(),
            np.zeros(window_count, np.int64),
        )

    def _draw_chunk_windows(self, chunk: _ChunkWindows, step_index: int) -> tuple[np.ndarray, ...]:
        """Return the chunk's rows of each field of `WindowBatch`."""
        rng, active_count, window_count = chunk.state.rng, len(chunk.packed_indices), len(chunk.starts)
        window_indices = np.arange(window_count, dtype=np.int64)
        phase = (chunk.state.tiling_phase + step_index * _PHASE_STRIDE) % 1
        chunk.starts = ((phase + window_indices) * (active_count / window_count)).astype(np.int64)
        center_frames = chunk.vad_indices.take(chunk.starts + self._window_length // 2, mode="wrap")
        return (
            chunk.starts[:, None],
            chunk.segment_indices[center_frames],
            ((window_indices[:, None] + step_index) % 2).astype(np.float32),
            rng.random((window_count, EOT_VALUE_COUNT), np.float32),
            rng.random((window_count, *self._encoder_values_shape), np.float32),
        )
