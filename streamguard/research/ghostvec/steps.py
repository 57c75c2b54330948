"""The slow steps of an audit, cached on disk so that an interrupted audit resumes."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import torch
from streamguard_kernels.jit import Floats

from streamguard.anonymize.transcribe import compute_error_rates
from streamguard.audio.arrays import pad_or_trim
from streamguard.audio.reader import read_mono
from streamguard.encoders.encoder import Encoder, l2_normalize
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator
from streamguard.research.evaluation.disk_cache import DiskCache, compute_cache_key
from streamguard.research.evaluation.saved_audio import save_and_reload
from streamguard.research.ghostvec import extraction
from streamguard.research.ghostvec.asr_model import AuditedModel
from streamguard.research.ghostvec.audit_result import REAL_SPEECH
from streamguard.research.ghostvec.synthesis import EmbeddingSynthesizer
from streamguard.runtime.parallel import get_cpu_count, map_ordered
from streamguard.runtime.torch_device import partition_threads

ClipsBySpeaker = dict[str, list[Floats]]  # mono at 16 kHz


class CachedAuditSteps:
    """Stores arrays in `output_directory`/cache and synthesized speech in `output_directory`/voices."""

    def __init__(self, model: AuditedModel, output_directory: Path, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._cache = DiskCache(output_directory / "cache", get_cpu_count())
        self._speech_directory = output_directory / "voices"
        for directory in (self._cache.directory, self._speech_directory):
            directory.mkdir(0o700, parents=True, exist_ok=True)  # Both will contain private speakers' voices.

    def extract_ghostvecs(self, speaker: str, run_count: int) -> tuple[Floats, np.ndarray]:
        """Return the GhostVecs (run_count, size) of `speaker`, and each run's step count (-1 on failure)."""
        model = self._model

        def extract_batch(*noise_batch: Floats) -> np.ndarray:
            """A cache entry is one array, so the step counts are its last column."""
            return np.column_stack(extraction.extract_ghostvecs(model, speaker, list(noise_batch))).astype(np.float32)

        rng = np.random.default_rng(model.speaker_token_ids[speaker])
        noise_clips = [extraction.make_background_noise(model.window_length, rng) for _ in range(run_count)]
        batches = (noise_clips[start : start + model.batch_size] for start in range(0, run_count, model.batch_size))
        label = f"{model.weights_digest} {speaker} {extraction.STEP_SIZE} {extraction.MAX_STEP_COUNT}"
        rows = np.vstack([self._cache.get_or_compute(label, extract_batch, *batch) for batch in batches])
        return rows[:, :-1], rows[:, -1].astype(int)

    def embed_with_asr_model(self, clips: list[Floats]) -> Floats:
        """Return the audited model's embeddings (clips, size)."""
        model = self._model
        return self._cache.get_or_compute(model.weights_digest, lambda *batch: model.embed_clips(batch), *clips)

    def embed_with_encoder(self, encoder: Encoder, clips: list[Floats]) -> Floats:
        """Return the speaker encoder's unit-norm embeddings (clips, size)."""
        return self._cache.map_cached(encoder.cache_key, encoder.embed, clips)

    def compute_centroid(self, encoder: Encoder, clips: list[Floats]) -> Floats:
        """Return the unit-norm mean of the speaker encoder's embeddings of `clips`."""
        return l2_normalize(self.embed_with_encoder(encoder, clips).sum(axis=0))

    def synthesize_clips(
        self, synthesizer: EmbeddingSynthesizer, condition: str, embeddings: dict[str, Floats], sentence_count: int
    ) -> ClipsBySpeaker:
        """Return `sentence_count` clips per speaker: sentence i in the voice of `embeddings[speaker][i]`."""

        def get_or_synthesize(speaker: str, index: int) -> Floats:
            cache_key = compute_cache_key(synthesizer.cache_key, embeddings[speaker])
            safe_name = re.sub(r"[^0-9A-Za-z_-]", "_", speaker)
            path = self._speech_directory / f"{cache_key[:8]} {condition}" / f"{safe_name}-{index}.flac"
            if path.exists():
                return read_mono(path)
            return save_and_reload(path, synthesizer.synthesize_sentence(embeddings[speaker][index], index))

        with partition_threads(self._device, sentence_count) as worker_count:
            return {
                speaker: list(map_ordered(partial(get_or_synthesize, speaker), range(sentence_count), worker_count))
                for speaker in embeddings
            }

    def compute_cer(self, sentences: list[Floats], clips_by_condition: dict[str, ClipsBySpeaker]) -> dict[str, float]:
        """Return the audited model's CER for the real `sentences` and for each condition that has clips.

        The reference texts are whisper-base's transcripts of `sentences`.
        """
        evaluator = AsrMosEvaluator(DiskCache(self._cache.directory), self._device.type)
        reference_texts = evaluator.transcribe_clips(sentences)

        def compute_condition_cer(clip_sets: list[list[Floats]]) -> float:
            hypotheses = [hypothesis for clips in clip_sets for hypothesis in self._transcribe_clips(clips)]
            return compute_error_rates(reference_texts * len(clip_sets), hypotheses)[0]

        cer = {REAL_SPEECH: compute_condition_cer([sentences])}
        for condition, clips_by_speaker in clips_by_condition.items():
            if clips_by_speaker:
                cer[condition] = compute_condition_cer(list(clips_by_speaker.values()))
        return cer

    def _transcribe_clips(self, clips: list[Floats]) -> list[str]:
        model = self._model

        def transcribe_batch(*batch: Floats) -> list[str]:
            return model.transcribe_clips([pad_or_trim(clip, model.window_length) for clip in batch])

        hypotheses = self._cache.get_or_compute(f"text {model.weights_digest}", transcribe_batch, *clips)
        return [str(hypothesis) for hypothesis in hypotheses]
