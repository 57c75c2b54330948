"""Measures conditions on one evaluation split, and collects the table rows and one record per trial.

The titles, notes, headings, record keys and cell values here are released as JSON and CSV. Do not reword them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from streamguard.encoders.encoder import Encoder
from streamguard.research.conversion.factory import Cloner
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator, AsrMosScores
from streamguard.research.evaluation.channels import TRANSFORMS
from streamguard.research.evaluation.clone_generator import Clone, CloneGenerator
from streamguard.research.evaluation.defense import DefenseOutcomes
from streamguard.research.evaluation.degradations import assign_degradations
from streamguard.research.evaluation.preset_runner import ProtectedSet
from streamguard.research.evaluation.references import build_references
from streamguard.research.evaluation.results import Table, TableRow, TrialRecord, format_rate
from streamguard.research.evaluation.verification import TrialResults
from streamguard.research.evaluation.verification_evaluator import ConditionAudio, VerificationEvaluator
from streamguard.runtime.hub_models import WAV2VEC2, WHISPER
from streamguard.scoring import quality

CLEAN_CONDITION = "clean"

_QUALITY_NOTE = "Means against the original. All are predictions: this is no listening test."
_ACCEPTANCE_NOTE = (
    "The share of trials that a judge accepts as their speaker, at the threshold that accepts 1% of clean "
    "strangers through the same channel. Intervals are 95%, over speakers. The controls are clean speech, and "
    "white noise of equal PESQ."
)
_DEFENSE_NOTE = (
    "A clone works if the judge finds it nearer to its speaker than to any other. Of the trials whose clean "
    "speech gives a clone that works, the share whose protected speech does not (Voice Guard, Eq. 10). Eq. 9 "
    "asks that the judge still identifies the protected speech itself, and Eq. 11 asks for both."
)
_STRICT_NOTE = (
    "Here a clip must also have at most 10% of its characters wrong, and a DNSMOS no lower than the 5th "
    "percentile of its unprotected counterparts. Arrows lead from the protected speech to its clone, on the "
    "trials whose clean clone is identified."
)
_PURIFIER_NOTE = (
    "The purifier is trained on other speakers' clean and protected speech. Band error is the mean distance from clean "
    "speech on its validation speakers, before and after it. Removed is the share of the drop in cosine that it undoes."
)
_REFERENCE_CHANNELS = (*TRANSFORMS, "restore", "purify")


@dataclass(frozen=True)
class _StrictScores:
    """The ASR and MOS scores of the four sets of clips that the strict criteria compare."""

    clean: AsrMosScores
    protected: AsrMosScores
    clean_clones: AsrMosScores
    protected_clones: AsrMosScores


class ResultsBuilder:
    """Accumulates the `tables` and `records` of an evaluation.

    Args:
        verifier: Provides the split, the evaluation encoders and the disk cache.
        clone_generator: Generates the clones for `add_clones`.
        asr_mos_evaluator: None to omit DNSMOS, error rates, MCD and the strict criteria, which are slow.
    """

    def __init__(
        self,
        verifier: VerificationEvaluator,
        clone_generator: CloneGenerator,
        asr_mos_evaluator: AsrMosEvaluator | None,
    ) -> None:
        self._verifier = verifier
        self._clone_generator = clone_generator
        self._asr_mos_evaluator = asr_mos_evaluator
        self._cache = verifier.cache
        self._trials = verifier.split.trials
        self._clean_clips = verifier.clean_audio.trials
        self._speaker_indices = np.array([trial.speaker_index for trial in self._trials])
        self._texts = [trial.utterance.text for trial in self._trials]
        self._quality_table = Table("Quality", _QUALITY_NOTE)
        self._acceptance_table = Table("Acceptance", _ACCEPTANCE_NOTE)
        self._defense_table = Table("Clones stopped", _DEFENSE_NOTE)
        self._strict_table = Table("The paper's strict measures", _STRICT_NOTE)
        self._purifier_table = Table("Purifier", _PURIFIER_NOTE)
        self.records: list[TrialRecord] = []

    @property
    def tables(self) -> list[Table]:
        """The tables that have at least one row."""
        tables = (self._quality_table, self._acceptance_table, self._defense_table, self._strict_table)
        return [table for table in (*tables, self._purifier_table) if table.rows]

    def add_quality(self, protected: ProtectedSet) -> None:
        """Add one row of objective quality metrics of the protected trials against the clean trials."""
        clip_sets = (self._clean_clips, protected.audio.trials)
        pesq = self._cache.map_cached("pesq", quality.compute_pesq, *clip_sets)
        stoi = self._cache.map_cached("stoi", quality.compute_stoi, *clip_sets)
        audible_fraction = self._cache.map_cached("audible_bins", quality.compute_audible_bin_fraction, *clip_sets)
        clean_lufs, protected_lufs = (
            self._cache.map_cached("loudness", quality.compute_loudness_lufs, clips) for clips in clip_sets
        )
        loudness_change = protected_lufs - clean_lufs
        row = {
            "Preset": protected.name,
            "Aimed at": ", ".join(encoder.name for encoder in protected.target_encoders),
            "PESQ": f"{pesq.mean():.2f}",
            "STOI": f"{stoi.mean():.3f}",
            "Audible bins": f"{audible_fraction.mean():.1%}",
            "Loudness: mean, largest": f"{loudness_change.mean():+.2f}, {max(loudness_change, key=abs):+.2f} LU",
        }
        if self._asr_mos_evaluator:
            for heading, asr_model in {"WER": WHISPER, "WER by wav2vec2": WAV2VEC2}.items():
                score_sets = [self._asr_mos_evaluator.score_clips(clips, self._texts, asr_model) for clips in clip_sets]
                row["DNSMOS"] = _format_score_change(scores.dnsmos.mean() for scores in score_sets)
                row[heading] = _format_rate_change(scores.compute_error_rates()[1] for scores in score_sets)
        self._quality_table.rows.append(row)

    def add_channels(self, protected: ProtectedSet, channels: Sequence[str], *, noise_control: bool) -> None:
        """Add one row of acceptance rates per channel and evaluation encoder, and the records of their trials.

        Each row includes the clean control and, with `noise_control`, white noise of equal PESQ.
        """
        controls = {"Clean": self._verifier.clean_audio}
        if noise_control:
            controls["Noise"] = self._verifier.make_noise_control(protected.audio)
        purifier = protected.purifier_network
        for channel in channels:
            control_results = {
                name: self._verifier.score_trials(audio, channel, purifier) for name, audio in controls.items()
            }
            results_by_encoder = self._verifier.score_trials(protected.audio, channel, purifier)
            if channel == "purify":
                self._add_purifier_rows(protected, results_by_encoder)
            for encoder, results in results_by_encoder.items():
                row = _format_row_labels(protected, channel, encoder)
                row["Accepted"] = format_rate(results.accepted, results.speaker_indices)
                row["Cosine / threshold"] = f"{results.cosines.mean():.2f} / {results.threshold:.2f}"
                row["Top-1"] = f"{results.identified.mean():.0%}"
                for name, control in control_results.items():
                    row[name] = f"{control[encoder].accepted.mean():.0%}"
                self._acceptance_table.rows.append(row)
                self.records += self._build_records(protected, channel, encoder, results)

    def add_clones(
        self,
        protected: ProtectedSet,
        cloner: Cloner,
        channels: Sequence[str],
        reference_durations_s: Sequence[int] = (),
    ) -> None:
        """Add one row of defense rates per channel, reference duration and evaluation encoder, and their records.

        The cloner's references pass through each of `channels` that yields one clip per trial without the clean clip.
        If there is none, the channel is "direct". Without `reference_durations_s`, each reference is one trial.
        Neither argument applies to precomputed clones.
        """
        if cloner.clone_directory:
            channels, reference_durations_s = (), ()
        for channel in [channel for channel in channels if channel in _REFERENCE_CHANNELS] or ["direct"]:
            for duration_s in [*reference_durations_s] or (None,):
                self._add_channel_clones(protected, cloner, channel, duration_s)

    def _add_purifier_rows(self, protected: ProtectedSet, purified_results: dict[Encoder, TrialResults]) -> None:
        purifier = protected.purifier
        assert purifier
        result_sets = [
            self._verifier.score_trials(self._verifier.clean_audio, "direct"),
            self._verifier.score_trials(protected.audio, "direct"),
            purified_results,
        ]
        for encoder in self._verifier.encoders:
            cosines = [float(results[encoder].cosines.mean()) for results in result_sets]
            clean_cosine, protected_cosine, purified_cosine = cosines
            cosine_drop = clean_cosine - protected_cosine
            row = _format_row_labels(protected, "purify", encoder) | {
                "Pairs": f"{purifier.duration_s:.0f} s of {purifier.speaker_count} speakers",
                "Band error": f"{_format_score_change([purifier.initial_error_db, purifier.final_error_db])} dB",
                "Cosine: clean, protected, purified": _format_score_change(cosines),
                "Removed": f"{(purified_cosine - protected_cosine) / cosine_drop:.0%}" if cosine_drop > 0 else "–",
            }
            self._purifier_table.rows.append(row)

    def _add_channel_clones(
        self, protected: ProtectedSet, cloner: Cloner, channel: str, reference_s: int | None
    ) -> None:
        def generate_clones(condition: str, audio: ConditionAudio) -> list[Clone]:
            clips = audio.get_trials(channel, protected.purifier_network)
            references = build_references(self._trials, clips, reference_s) if reference_s else clips
            return self._clone_generator.generate_clones(cloner, condition, references, channel)

        clean_clones = generate_clones(CLEAN_CONDITION, self._verifier.clean_audio)
        clones = generate_clones(protected.name, protected.audio)
        protected_results = self._verifier.score_trials(protected.audio, channel, protected.purifier_network)
        clean_clone_results_by_encoder = self._verify_clones(clean_clones)
        clone_results_by_encoder = self._verify_clones(clones)
        strict_scores = self._compute_strict_scores(protected, clean_clones, clones)
        for encoder in self._verifier.encoders:
            clean_clone_results = clean_clone_results_by_encoder[encoder]
            clone_results = clone_results_by_encoder[encoder]
            outcomes = DefenseOutcomes(
                clean_clone_passes=clean_clone_results.identified,
                protected_passes=protected_results[encoder].identified,
                protected_clone_fails=~clone_results.identified,
            )
            labels = _format_row_labels(protected, channel, encoder) | {"Cloner": cloner.name}
            if reference_s:
                labels["Reference"] = f"{reference_s} s"
            row = labels | self._format_defense_rates(outcomes)
            row["Cosine"] = _format_score_change([clean_clone_results.cosines.mean(), clone_results.cosines.mean()])
            row["Accepted"] = format_rate(clone_results.accepted, clone_results.speaker_indices)
            row["Clean clones accepted"] = f"{clean_clone_results.accepted.mean():.0%}"
            self._defense_table.rows.append(row)
            records = self._build_records(protected, channel, encoder, clone_results)
            for index, (record, clone) in enumerate(zip(records, clones, strict=True)):
                record["cloner"] = cloner.name
                record["cloner_weights"] = cloner.weights_digest
                record["reference_s"] = reference_s or ""
                record["clone"] = str(clone.path)
                record["source"] = str(clone.source_path or "")
                record["clean_clone_cosine"] = float(clean_clone_results.cosines[index])
                record |= _build_outcome_columns(outcomes, index, prefix="")
            if strict_scores:
                self._add_strict_results(labels, protected, outcomes, strict_scores, records)
            self.records += records

    def _verify_clones(self, clones: list[Clone]) -> dict[Encoder, TrialResults]:
        return self._verifier.score_trials(ConditionAudio([clone.speech for clone in clones]), "direct")

    def _compute_strict_scores(
        self, protected: ProtectedSet, clean_clones: list[Clone], protected_clones: list[Clone]
    ) -> _StrictScores | None:
        evaluator = self._asr_mos_evaluator
        if evaluator is None:
            return None

        def score_clones(clones: list[Clone]) -> AsrMosScores:
            return evaluator.score_clips([clone.speech for clone in clones], [clone.text for clone in clones])

        return _StrictScores(
            clean=evaluator.score_clips(self._clean_clips, self._texts),
            protected=evaluator.score_clips(protected.audio.trials, self._texts),
            clean_clones=score_clones(clean_clones),
            protected_clones=score_clones(protected_clones),
        )

    def _add_strict_results(
        self,
        labels: TableRow,
        protected: ProtectedSet,
        outcomes: DefenseOutcomes,
        scores: _StrictScores,
        records: list[TrialRecord],
    ) -> None:
        """Add a row to the strict table, and the strict columns to `records`. `outcomes` are the non-strict ones."""
        strict_outcomes = DefenseOutcomes(
            outcomes.clean_clone_passes & scores.clean_clones.compute_quality_mask(scores.clean_clones),
            outcomes.protected_passes & scores.protected.compute_quality_mask(scores.clean),
            outcomes.protected_clone_fails | ~scores.protected_clones.compute_quality_mask(scores.clean_clones),
        )
        mcd_db = self._cache.map_cached(
            "mcd", quality.compute_cepstral_distortion, self._clean_clips, protected.audio.trials
        )
        row = labels | self._format_defense_rates(strict_outcomes)
        row["Least DNSMOS"] = _format_score_change([scores.clean.mos_threshold, scores.clean_clones.mos_threshold])
        eligible_indices = np.flatnonzero(outcomes.clean_clone_passes)
        if len(eligible_indices):
            protected_rate = outcomes.protected_passes[eligible_indices].mean()
            clone_rate = (~outcomes.protected_clone_fails[eligible_indices]).mean()
            protected_cer, protected_wer = scores.protected.compute_error_rates(eligible_indices)
            clone_cer, clone_wer = scores.protected_clones.compute_error_rates(eligible_indices)
            row["MCD"] = f"{mcd_db[eligible_indices].mean():.2f}"
            row["Identified"] = f"{protected_rate:.0%} → {clone_rate:.0%}"
            row["DNSMOS"] = _format_score_change(
                clip_scores.dnsmos[eligible_indices].mean()
                for clip_scores in (scores.protected, scores.protected_clones)
            )
            row["CER"] = _format_rate_change([protected_cer, clone_cer])
            row["WER"] = _format_rate_change([protected_wer, clone_wer])
        self._strict_table.rows.append(row)
        for index, record in enumerate(records):
            record |= _build_outcome_columns(strict_outcomes, index, prefix="strict_")
            record["mcd"] = float(mcd_db[index])
            record |= _build_asr_mos_columns(scores.protected, index, prefix="protected_")
            record |= _build_asr_mos_columns(scores.clean_clones, index, prefix="clean_clone_")
            record |= _build_asr_mos_columns(scores.protected_clones, index, prefix="clone_")

    def _format_defense_rates(self, outcomes: DefenseOutcomes) -> TableRow:
        is_eligible = outcomes.clean_clone_passes

        def format_eligible_rate(mask: np.ndarray) -> str:
            return f"{mask[is_eligible].mean():.1%}" if is_eligible.any() else "–"

        return {
            "Clean clones that work": f"{is_eligible.sum()} of {len(is_eligible)}",
            "Stopped": format_rate(outcomes.protected_clone_fails[is_eligible], self._speaker_indices[is_eligible]),
            "Eq. 9": format_eligible_rate(outcomes.protected_passes),
            "Eq. 11": format_eligible_rate(outcomes.is_defended),
        }

    def _build_records(
        self, protected: ProtectedSet, channel: str, encoder: Encoder, results: TrialResults
    ) -> list[TrialRecord]:
        """Return one record per score. A channel yields one or more scores per trial, or one per speaker."""
        speaker_names = {trial.speaker_index: trial.utterance.speaker for trial in self._trials}
        scores_per_trial = len(results.cosines) // len(self._trials)
        targets = " ".join(f"{target.name}={target.weights_digest}" for target in protected.target_encoders)
        records: list[TrialRecord] = [
            {
                "preset": protected.name,
                "aimed_at": targets,
                "seed": self._clone_generator.seed,
                "channel": channel,
                "speaker": speaker_names[speaker_index],
                "file": str(self._trials[index // scores_per_trial].utterance.path) if scores_per_trial else "",
                "judge": encoder.name,
                "judge_weights": encoder.weights_digest,
                "cosine": float(results.cosines[index]),
                "threshold": results.threshold,
                "accepted": bool(results.accepted[index]),
                "identified": bool(results.identified[index]),
            }
            for index, speaker_index in enumerate(results.speaker_indices)
        ]
        if channel == "restore":
            for record, degradation in zip(records, assign_degradations(self._verifier.split.all_trials), strict=False):
                record["degradation"] = degradation.name
        return records


def _format_row_labels(protected: ProtectedSet, channel: str, encoder: Encoder) -> TableRow:
    is_target = any(encoder.weights_digest == target.weights_digest for target in protected.target_encoders)
    role = "aimed at" if is_target else "unseen"
    return {"Preset": protected.name, "Channel": channel, "Judge": f"{encoder.name}, {role}"}


def _build_outcome_columns(outcomes: DefenseOutcomes, trial_index: int, *, prefix: str) -> TrialRecord:
    return {
        f"{prefix}counted": bool(outcomes.clean_clone_passes[trial_index]),
        f"{prefix}eq9": bool(outcomes.protected_passes[trial_index]),
        f"{prefix}eq10": bool(outcomes.protected_clone_fails[trial_index]),
        f"{prefix}eq11": bool(outcomes.is_defended[trial_index]),
    }


def _build_asr_mos_columns(scores: AsrMosScores, trial_index: int, *, prefix: str) -> TrialRecord:
    cer, wer = scores.compute_error_rates([trial_index])
    return {
        f"{prefix}dnsmos": float(scores.dnsmos[trial_index]),
        f"{prefix}cer": float(cer),
        f"{prefix}wer": float(wer),
    }


def _format_score_change(scores: Iterable[float]) -> str:
    return " → ".join(f"{score:.2f}" for score in scores)


def _format_rate_change(rates: Iterable[float]) -> str:
    return " → ".join("–" if np.isnan(rate) else f"{rate:.1%}" for rate in rates)
