"""Speaker verification of a condition's audio by the evaluation encoders, through each channel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.encoders.encoder import Encoder
from streamguard.research.evaluation.channels import TRANSFORMS, restore_spectrum, sample_excerpts
from streamguard.research.evaluation.degradations import assign_degradations
from streamguard.research.evaluation.disk_cache import DiskCache
from streamguard.research.evaluation.purifier.network import Purifier
from streamguard.research.evaluation.split import EvaluationSplit
from streamguard.research.evaluation.verification import LabeledEmbeddings, TrialResults, compute_decision_threshold
from streamguard.research.evaluation.voice_shifts import SHIFT_GRID, generate_shift_candidates
from streamguard.runtime.parallel import map_ordered
from streamguard.scoring.quality import compute_pesq, find_noise_gain_for_pesq

CHANNELS = (
    *("direct", "opus", "mp3", "excerpt", "pooled", "joined", "eq", "master"),
    *("call", "phone", "vocoder", "two-renders", "re-enrol", "restore", "unshift", "purify"),
)


@dataclass(frozen=True)
class ConditionAudio:
    """The clips of a split under one condition, in the split's order, mono at 16 kHz."""

    trials: list[Floats]
    enrollment: list[Floats] = field(default_factory=list)  # required only by the channel `re-enrol`
    second_render: list[Floats] = field(default_factory=list)  # the trials with another seed, for `two-renders`
    restored: list[Floats] = field(default_factory=list)  # the trials degraded, protected and restored, for `restore`

    def get_trials(self, channel: str, purifier: Purifier | None) -> list[Floats]:
        """Return the trials after `restore` or `purify`, which depend on the preset. Other channels are not applied."""
        if channel == "purify":
            assert purifier
            return list(map(purifier.purify_speech, self.trials))
        return self.restored if channel == "restore" else self.trials


@dataclass(frozen=True)
class VerificationEvaluator:
    """Verifies trials against speaker centroids from the split's clean enrollment clips."""

    split: EvaluationSplit
    encoders: Sequence[Encoder]
    cache: DiskCache

    @cached_property
    def clean_audio(self) -> ConditionAudio:
        """The unprotected condition."""
        trials = [clip.speech for clip in self.split.trials]
        enrollment = [clip.speech for clip in self.split.enrollment]
        return ConditionAudio(trials, enrollment, trials, self._all_clean_audio.restored[: len(trials)])

    def score_trials(
        self, audio: ConditionAudio, channel: str, purifier: Purifier | None = None
    ) -> dict[Encoder, TrialResults]:
        """Return each encoder's results for `audio` after `channel`, which is one of `CHANNELS`.

        Each threshold is calibrated on all clean trials, measured or not, after the same channel.
        `purify` requires `purifier`.
        """
        clean_centroids = self._clean_centroids
        centroids = self._compute_centroids(audio) if channel == "re-enrol" else clean_centroids
        clean_trials = self._embed_trials(self._all_clean_audio, channel, purifier)
        trials = self._embed_trials(audio, channel, purifier)
        results = {}
        for index, encoder in enumerate(self.encoders):
            threshold = compute_decision_threshold(clean_trials[index], clean_centroids[index])
            results[encoder] = TrialResults.from_embeddings(trials[index], centroids[index], threshold)
        return results

    def make_noise_control(self, protected: ConditionAudio) -> ConditionAudio:
        """Return the clean clips with white noise, each at the PESQ of its counterpart in `protected`."""
        clean = self.clean_audio
        return ConditionAudio(
            trials=self._add_matched_noise(clean.trials, protected.trials, seed=0),
            enrollment=self._add_matched_noise(clean.enrollment, protected.enrollment, seed=0),
            second_render=self._add_matched_noise(clean.trials, protected.trials, seed=1),
            restored=self._add_matched_noise(clean.restored, protected.restored, seed=0),
        )

    def _add_matched_noise(self, clean_clips: list[Floats], protected_clips: list[Floats], seed: int) -> list[Floats]:
        """Return as many clips as `protected_clips` has, which may be none."""
        gains = self.cache.map_cached("noise level", _find_matched_noise_gain, clean_clips, protected_clips)
        return [
            clip + float(gain) * _make_white_noise(len(clip), seed)
            for clip, gain in zip(clean_clips, gains, strict=False)
        ]

    @cached_property
    def _all_clean_audio(self) -> ConditionAudio:
        """The clean trials, measured or not."""
        clips = [clip.speech for clip in self.split.all_trials]
        degradations = assign_degradations(self.split.all_trials)
        restored = [
            degradation.restore_speech(degradation.degrade_speech(clip), clip)
            for degradation, clip in zip(degradations, clips, strict=True)
        ]
        return ConditionAudio(clips, second_render=clips, restored=restored)

    @cached_property
    def _clean_centroids(self) -> list[Floats]:
        return self._compute_centroids(self.clean_audio)

    def _compute_centroids(self, audio: ConditionAudio) -> list[Floats]:
        """Return one array (speakers, size) per encoder."""
        speaker_indices = np.array([clip.speaker_index for clip in self.split.enrollment])
        return [
            LabeledEmbeddings(embeddings, speaker_indices).pool_by_speaker().embeddings
            for embeddings in self._embed_clips(audio.enrollment, "direct")
        ]

    def _embed_trials(self, audio: ConditionAudio, channel: str, purifier: Purifier | None) -> list[LabeledEmbeddings]:
        """Return each encoder's embeddings of `audio.trials` after `channel`, which may change their number."""
        clips = audio.get_trials(channel, purifier)
        clean_trials = self.split.all_trials[: len(clips)]
        speaker_indices = np.array([trial.speaker_index for trial in clean_trials])
        if channel == "eq":
            clips = [restore_spectrum(clip, trial.speech) for clip, trial in zip(clips, clean_trials, strict=True)]
        elif channel == "two-renders":
            clips = [(first + second) / 2 for first, second in zip(clips, audio.second_render, strict=True)]
        elif channel == "excerpt":
            excerpts_by_trial = [sample_excerpts(clip, seed) for seed, clip in enumerate(clips)]
            clips = [excerpt for excerpts in excerpts_by_trial for excerpt in excerpts]
            speaker_indices = speaker_indices.repeat(len(excerpts_by_trial[0]))
        elif channel == "joined":
            rows_by_speaker = [np.flatnonzero(speaker_indices == index) for index in np.unique(speaker_indices)]
            clips = [np.concatenate([clips[row] for row in rows]) for rows in rows_by_speaker]
            speaker_indices = np.unique(speaker_indices)
        transform_name = channel if channel in (*TRANSFORMS, "unshift") else "direct"
        results = [LabeledEmbeddings(rows, speaker_indices) for rows in self._embed_clips(clips, transform_name)]
        return [result.pool_by_speaker() for result in results] if channel == "pooled" else results

    def _embed_clips(self, clips: list[Floats], transform_name: str) -> list[Floats]:
        """Return one array (clips, size) per encoder, or (clips, candidates, size) for `unshift`."""
        embed_clip = partial(self._embed_clip, transform_name=transform_name)
        embeddings_by_clip = map_ordered(embed_clip, clips, self.cache.worker_count)
        return [np.array(embeddings) for embeddings in zip(*embeddings_by_clip, strict=True)]

    def _embed_clip(self, clip: Floats, transform_name: str) -> list[np.ndarray]:
        """Return one embedding per encoder. The transform runs at most once, and only on a cache miss."""
        is_search = transform_name == "unshift"
        label = f"unshift {SHIFT_GRID}" if is_search else transform_name
        candidates: list[Floats] = []

        def embed_transformed(encoder: Encoder, waveform: Floats) -> Floats:
            nonlocal candidates
            if not candidates:
                candidates = (
                    generate_shift_candidates(waveform) if is_search else [TRANSFORMS[transform_name](waveform)]
                )
            embeddings = np.array(list(map(encoder.embed, candidates)))
            return embeddings if is_search else embeddings[0]

        return [
            self.cache.get_or_compute(f"{label} {encoder.cache_key}", partial(embed_transformed, encoder), clip)
            for encoder in self.encoders
        ]


def _make_white_noise(sample_count: int, seed: int) -> Floats:
    return np.random.default_rng([sample_count, seed]).standard_normal(sample_count, np.float32)


def _find_matched_noise_gain(clean: Floats, protected: Floats) -> float:
    return find_noise_gain_for_pesq(clean, _make_white_noise(len(clean), seed=0), compute_pesq(clean, protected))
