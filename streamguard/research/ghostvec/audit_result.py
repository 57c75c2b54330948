"""The result of an audit: the paper's verification metrics, and one record per speaker.

The condition names and the record keys in this module are released as JSON.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.encoders.encoder import l2_normalize
from streamguard.research.evaluation.detection import DetectionScores, bootstrap_eer_interval
from streamguard.research.evaluation.verification import LabeledEmbeddings

# Conditions. All but REAL_SPEECH are synthesized from embeddings of the audited model.
REAL_SPEECH = "real speech"
GENUINE = "genuine"  # embeddings of real speech
RAW = "raw"  # GhostVecs
REPAIRED = "repaired"  # GhostVecs after the paper's SVD repair
TEMPLATE_ONLY = "template only"  # the control: the nearest template speaker's embeddings
RECENTERED = "recentred"  # GhostVecs after our own repair

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class EvaluatorEmbeddings:
    """One evaluation encoder's embeddings. The speakers are in the order of `AuditResult.speakers`."""

    centroids: Floats  # (speakers, size), from real speech
    trials: dict[str, Floats]  # by condition: (speakers, clips, size)
    calibration_pairs: Floats  # (template speakers, 2, size): an enrollment and a trial embedding per speaker

    def compute_metrics(self, condition: str) -> JsonObject:
        """Return the EER with its 95% interval, the minDCF, and the minimum and actual Cllr of `condition`."""
        speaker_count, clip_count, embedding_size = self.trials[condition].shape
        speaker_indices = np.arange(speaker_count).repeat(clip_count)
        trials = LabeledEmbeddings(self.trials[condition].reshape(-1, embedding_size), speaker_indices)
        scores = DetectionScores.from_embeddings(trials, self.centroids)
        calibration_trials = LabeledEmbeddings(self.calibration_pairs[:, 1], np.arange(len(self.calibration_pairs)))
        calibration_scores = DetectionScores.from_embeddings(calibration_trials, self.calibration_pairs[:, 0])
        return {
            "eer": scores.eer,
            "eer_interval": bootstrap_eer_interval(trials, self.centroids),
            "min_dcf": scores.compute_min_dcf(),
            "min_cllr": scores.min_cllr,
            "actual_cllr": scores.calibrate_on(calibration_scores).cllr,
        }


@dataclass
class AuditResult:
    """The measurements of an audit. A field stays empty if the speech that it requires was not supplied.

    Attributes:
        model: The audited model's directory or hub name.
        speakers: The names of the audited speakers.
        step_counts: By speaker, the gradient steps of each run; -1 for a failed run.
        embeddings: By condition and speaker, the audited model's embeddings (runs, size).
        nearest_templates: By speaker, the name of the template speaker used for the repair.
        cer: By condition, the audited model's character error rate.
        evaluator_embeddings: By evaluation encoder name.
    """

    model: str
    speakers: list[str]
    step_counts: dict[str, np.ndarray] = field(default_factory=dict)
    embeddings: dict[str, dict[str, Floats]] = field(
        default_factory=lambda: {condition: {} for condition in (GENUINE, RAW, REPAIRED, TEMPLATE_ONLY, RECENTERED)}
    )
    nearest_templates: dict[str, str] = field(default_factory=dict)
    cer: dict[str, float] = field(default_factory=dict)
    evaluator_embeddings: dict[str, EvaluatorEmbeddings] = field(default_factory=dict)

    def get_plot_embeddings(self) -> dict[str, dict[str, Floats]]:
        """Return the non-empty conditions that the t-SNE plot shows."""
        conditions = (GENUINE, RAW, REPAIRED)
        return {condition: self.embeddings[condition] for condition in conditions if self.embeddings[condition]}

    def compute_speaker_means(self, condition: str) -> Floats:
        """Return (speakers, size): each speaker's mean embedding in `condition`."""
        return np.array([rows.mean(axis=0) for rows in self.embeddings[condition].values()])

    def to_dict(self) -> JsonObject:
        """Return the JSON object that `audit-asr --json` prints."""
        is_successful = np.concatenate(list(self.step_counts.values())) >= 0
        return {
            "model": self.model,
            "reached": float(np.mean(is_successful)),
            "speakers": [self._build_speaker_record(index) for index in range(len(self.speakers))],
            "judges": {
                encoder_name: {condition: embeddings.compute_metrics(condition) for condition in embeddings.trials}
                for encoder_name, embeddings in self.evaluator_embeddings.items()
            },
            "cer": self.cer,
        }

    def _build_speaker_record(self, speaker_index: int) -> JsonObject:
        name = self.speakers[speaker_index]
        step_counts = self.step_counts[name]
        successful_step_counts = step_counts[step_counts >= 0]
        record: JsonObject = {
            "speaker": name,
            "attempts": len(step_counts),
            "reached": len(successful_step_counts),
            "median_steps": float(np.median(successful_step_counts)) if len(successful_step_counts) else None,
        }
        if self.nearest_templates:
            record["template"] = self.nearest_templates[name]
        if self.embeddings[GENUINE]:
            ghostvecs = _center_and_normalize(self.compute_speaker_means(RAW))
            genuine = _center_and_normalize(self.compute_speaker_means(GENUINE))
            record["in_the_model"] = _compute_similarity(ghostvecs[speaker_index, None], genuine, speaker_index)
        record["judges"] = {
            encoder_name: {
                condition: _compute_similarity(trials[speaker_index], embeddings.centroids, speaker_index)
                for condition, trials in embeddings.trials.items()
            }
            for encoder_name, embeddings in self.evaluator_embeddings.items()
        }
        return record


def _center_and_normalize(speaker_means: Floats) -> Floats:
    """Remove the component common to all speakers, which dominates each embedding, and L2-normalize."""
    if len(speaker_means) > 1:
        speaker_means = speaker_means - speaker_means.mean(axis=0)
    return l2_normalize(speaker_means)


def _compute_similarity(embeddings: Floats, centroids: Floats, speaker_index: int) -> JsonObject:
    """Return the mean cosine of `embeddings` to `centroids[speaker_index]`, and that centroid's rank (1 is nearest)."""
    cosines = (embeddings @ centroids.T).mean(axis=0)
    return {"cosine": float(cosines[speaker_index]), "rank": int((cosines >= cosines[speaker_index]).sum())}
