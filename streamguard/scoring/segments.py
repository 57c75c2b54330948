"""The 3 s segments of speech that an attacker could cut from a chunk, in every distinct mix of its channels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.ndimage
from streamguard_kernels.jit import Floats

from streamguard.audio.channel_mixes import find_channel_mixes, is_difference_mix, is_scaled_copy, isolates_voice
from streamguard.audio.preprocessing import MIN_SIGNAL_RMS, normalize_level
from streamguard.audio.vad import HANGOVER_FRAMES, VAD_FRAME_S, VoiceDetector, get_sample_indices, split_vad_frames
from streamguard.encoders.encoder import Encoder

Span = tuple[float, float]  # start and end in seconds

SEGMENT_FRAMES = 94  # 3 s
_SECOND_FRAMES = 2 * HANGOVER_FRAMES + 1
_LEVEL_GROUP_DB = 18
_ACTIVE_RATIO = 10 ** (-25 / 20)  # of the loudest frame within a second
_MIN_MIX_RATIO = 1e-4  # of the loudest channel: under it, a frame of a mix is rounding error
_MIN_DUPLICATE_COVERAGE = 0.9
_MIN_CLEAR_FRAMES = 12  # 0.13 s of voice, with its hangover


@dataclass(frozen=True)
class Segment:
    mix_index: int
    frame_indices: np.ndarray  # sorted VAD frames; long pauses are skipped
    is_primary: bool  # False where an earlier mix holds the same voice at least as clearly

    @property
    def span_s(self) -> Span:
        return int(self.frame_indices[0]) * VAD_FRAME_S, int(self.frame_indices[-1] + 1) * VAD_FRAME_S

    def extract_waveform(self, waveforms: Floats) -> Floats:
        """Return the segment's samples from `waveforms` (mixes, samples)."""
        return np.asarray(waveforms[self.mix_index].take(get_sample_indices(self.frame_indices, waveforms.shape[1])))


@dataclass(frozen=True)
class Segmentation:
    """Segments that overlap by half or more and cover all the voice in a chunk. It holds no audio."""

    mixes: Floats  # (mixes, channels)
    vad_mask: np.ndarray  # (mixes, vad_frames): the frames that segments cover
    levels: Floats  # (mixes, vad_frames): RMS
    segments: list[Segment]

    @classmethod
    def from_audio(cls, audio: Floats, detector: VoiceDetector) -> "Segmentation":
        """Segment the restored `audio` (samples, channels) at 16 kHz. Mixes without voice of their own are dropped."""
        channel_levels = compute_frame_levels(audio.T).max(axis=0)
        mixes: list[Floats] = []
        masks: list[np.ndarray] = []
        mix_frames: list[Floats] = []
        segments = []
        for mix in find_channel_mixes(audio):
            frames, is_difference = split_vad_frames(audio @ mix), is_difference_mix(mix)
            is_covered = np.any(masks, axis=0) if masks else None
            groups = _find_voice_groups(frames, channel_levels, detector, is_covered, is_difference=is_difference)
            mask = np.zeros(len(frames), bool)
            for indices in _split_segments(groups):
                covering_mixes = [
                    other_frames[indices]
                    for other_frames, other_mask in zip(mix_frames, masks, strict=True)
                    if other_mask[indices].mean() >= _MIN_DUPLICATE_COVERAGE
                ]
                if any(is_scaled_copy(frames[indices], other) for other in covering_mixes):
                    continue
                is_primary = all(isolates_voice(frames[indices], other) for other in covering_mixes)
                if is_primary or not is_difference:
                    segments.append(Segment(len(mixes), indices, is_primary))
                    mask[indices] = True
            if mask.any() or not mixes:
                mixes.append(mix)
                masks.append(mask)
                mix_frames.append(frames)
        return cls(np.array(mixes), np.array(masks), np.array([frames.std(axis=1) for frames in mix_frames]), segments)

    @property
    def voice_mask(self) -> np.ndarray:
        """(vad_frames,): the frames with voice in any mix."""
        return np.asarray(self.vad_mask.any(axis=0))

    @property
    def active_mask(self) -> np.ndarray:
        """Like `vad_mask`, without the pauses in and around the speech."""
        local_peaks = scipy.ndimage.maximum_filter1d(self.levels, _SECOND_FRAMES, axis=1)
        return np.asarray(self.vad_mask & (self.levels > _ACTIVE_RATIO * local_peaks))

    def find_nearest_segments(self) -> np.ndarray:
        """Return, shaped like `vad_mask`, the index of the segment whose center is nearest to each frame, or -1."""
        nearest, depths = np.full(self.vad_mask.shape, -1), np.full(self.vad_mask.shape, -1)
        for index, segment in enumerate(self.segments):
            positions = np.arange(len(segment.frame_indices))
            depth = np.minimum(positions, positions[::-1])
            is_deeper = depth > depths[segment.mix_index, segment.frame_indices]
            nearest[segment.mix_index, segment.frame_indices[is_deeper]] = index
            depths[segment.mix_index, segment.frame_indices[is_deeper]] = depth[is_deeper]
        return nearest

    def embed_segments(self, encoder: Encoder, waveforms: Floats, indices: np.ndarray | None = None) -> Floats:
        """Return a unit vector for each segment of `waveforms` (mixes, samples), or for those at `indices`."""
        segments = self.segments if indices is None else [self.segments[index] for index in indices]
        return encoder.embed_segments([normalize_level(segment.extract_waveform(waveforms)) for segment in segments])


def compute_frame_levels(waveforms: Floats) -> Floats:
    """Return the RMS (..., vad_frames) of `waveforms` (..., samples)."""
    return np.asarray(split_vad_frames(waveforms).std(axis=-1))


def _find_voice_groups(
    frames: Floats,
    channel_levels: Floats,
    detector: VoiceDetector,
    is_covered: np.ndarray | None,
    *,
    is_difference: bool,
) -> list[np.ndarray]:
    """Return the indices of the voice in one mix's `frames` (vad_frames, 512), in groups of similar level.

    In the frames that earlier mixes cover (`is_covered`), and in a difference, only a clear voice counts. The rest of
    such a mix is mostly background, whose embedding would match its original whether or not the voice is protected.
    """
    levels, waveform = frames.std(axis=1), frames.ravel()
    if is_covered is None:
        is_voiced = detector.detect_voice(waveform)
    else:
        is_clear = detector.detect_clear_voice(waveform)
        is_near_clear = scipy.ndimage.maximum_filter1d(is_clear, _SECOND_FRAMES)
        is_voiced = np.where(is_covered, is_clear, is_near_clear if is_difference else detector.detect_voice(waveform))
    is_signal = levels > np.maximum(_MIN_MIX_RATIO * channel_levels, MIN_SIGNAL_RMS)
    # In a later mix, a short and quiet group is the end of a word under the background.
    min_frame_count = _SECOND_FRAMES if is_covered is None else SEGMENT_FRAMES
    groups = _group_by_level(levels, np.flatnonzero(is_voiced & is_signal), min_frame_count)
    # The VAD's hangover can reach into a noise floor, which is no voice and could not be protected.
    voiced_groups = groups[:1]
    for group in groups[1:]:
        group_waveform = frames[group].ravel()
        if not detector.detect_voice(group_waveform).any():
            continue
        # A pause with the onset of a word would be scored by its background alone.
        if len(group) < SEGMENT_FRAMES and 0 < detector.detect_clear_voice(group_waveform).sum() < _MIN_CLEAR_FRAMES:
            voiced_groups[-1] = np.union1d(voiced_groups[-1], group)
        else:
            voiced_groups.append(group)
    return voiced_groups


def _split_segments(groups: list[np.ndarray]) -> list[np.ndarray]:
    segments = []
    for frames in groups:
        last_start = max(len(frames) - SEGMENT_FRAMES, 0)
        starts = np.linspace(0, last_start, -(-last_start // (SEGMENT_FRAMES // 2)) + 1).astype(int)
        segments += [frames[start : start + SEGMENT_FRAMES] for start in starts]
    return segments


def _group_by_level(levels: Floats, frames: np.ndarray, min_frame_count: int) -> list[np.ndarray]:
    """Split `frames` into groups of similar level, loudest first, because loud speech dominates an embedding.

    A group of fewer than `min_frame_count` frames joins the next louder one.
    """
    if not len(frames):
        return []
    local_peaks = scipy.ndimage.maximum_filter1d(levels, _SECOND_FRAMES)[frames]
    groups = 20 * np.log10(local_peaks.max() / local_peaks) // _LEVEL_GROUP_DB
    # Less than a second at a lower level is the edge of a pause.
    groups = scipy.ndimage.grey_opening(groups, _SECOND_FRAMES, mode="constant")
    for group in np.unique(groups)[:0:-1]:
        if (groups == group).sum() < min_frame_count:
            groups[groups == group] = groups[groups < group].max()
    return [frames[groups == group] for group in np.unique(groups)]


def merge_spans(spans: Iterable[Span], max_gap_s: float = 0) -> list[Span]:
    """Return the sorted union of `spans`, with gaps of up to `max_gap_s` closed."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + max_gap_s + 1e-6:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def sum_spans(spans: Iterable[Span]) -> float:
    """Return the duration in seconds of the union of `spans`."""
    return sum(end - start for start, end in merge_spans(spans))
