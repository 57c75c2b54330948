"""The slow metrics of `--listening`: predicted MOS and ASR error rates. All waveforms are mono at 16 kHz."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.anonymize.transcribe import compute_error_rates, transcribe_speech
from streamguard.research.evaluation.disk_cache import DiskCache
from streamguard.runtime.hub_models import WHISPER, HubModel
from streamguard.scoring.quality import compute_dnsmos

_MAX_CER = 0.1  # Voice Guard's ASR threshold
# Voice Guard's MOS threshold of 3 is on MOSNet's scale, so ours is this quantile of the unprotected clips' DNSMOS.
_MOS_THRESHOLD_QUANTILE = 0.05


@dataclass(frozen=True)
class AsrMosScores:
    """One entry per clip in each field."""

    dnsmos: np.ndarray
    reference_texts: list[str]  # empty for a clip without a transcript
    hypotheses: list[str]

    @property
    def mos_threshold(self) -> float:
        """The minimum DNSMOS for the protected counterparts of these clips."""
        return float(np.quantile(self.dnsmos, _MOS_THRESHOLD_QUANTILE))

    def compute_error_rates(self, clip_indices: Iterable[int] | None = None) -> tuple[float, float]:
        """Return the CER and WER over `clip_indices` (default: all clips), or NaN if none has a reference text."""
        if clip_indices is None:
            clip_indices = range(len(self.reference_texts))
        indices = [index for index in clip_indices if self.reference_texts[index]]
        if not indices:
            return np.nan, np.nan
        reference_texts = [self.reference_texts[index] for index in indices]
        return compute_error_rates(reference_texts, [self.hypotheses[index] for index in indices])

    def compute_quality_mask(self, unprotected: "AsrMosScores") -> np.ndarray:
        """Return a mask of the clips that meet the MOS and CER thresholds of the strict form of Eq. 9 and 10."""
        cers = np.array([self.compute_error_rates([index])[0] for index in range(len(self.reference_texts))])
        is_unintelligible = cers > _MAX_CER  # False for NaN, so a clip without a transcript passes.
        return np.asarray((self.dnsmos >= unprotected.mos_threshold) & ~is_unintelligible)


@dataclass(frozen=True)
class AsrMosEvaluator:
    """Computes DNSMOS and ASR hypotheses, and caches them on disk."""

    cache: DiskCache
    device: str

    def score_clips(self, clips: list[Floats], texts: list[str], asr_model: HubModel = WHISPER) -> AsrMosScores:
        """Score `clips` against their reference `texts`. ASR is skipped if every text is empty."""
        hypotheses = self.transcribe_clips(clips, asr_model) if any(texts) else texts
        return AsrMosScores(self.cache.map_cached("dnsmos", compute_dnsmos, clips), texts, hypotheses)

    def transcribe_clips(self, clips: list[Floats], asr_model: HubModel = WHISPER) -> list[str]:
        """Return one ASR hypothesis per clip."""
        transcribe_clip = partial(transcribe_speech, model=asr_model, device=self.device)
        return [str(hypothesis) for hypothesis in self.cache.map_cached(asr_model.revision, transcribe_clip, clips)]
