"""Reproduce Table 1 of the VoicePrivacy paper (Akti et al., 2024) for our systems, and measure their leakage.

An interrupted run resumes.
"""

import argparse
from collections.abc import Callable
from functools import cache
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.common import (
    CAMPPLUS_TEST_NAME,
    DISK_CACHE,
    OUTPUT_DIRECTORY,
    add_encoders_option,
    concatenate_utterances,
    get_corpus_directory,
    load_named_encoders,
    print_table,
    read_manifest_rows,
    read_speakers,
    read_training_speakers,
)
from bench.evaluation import ASR_MODELS, add_asr_model_option
from bench.recipes.synthetic_speech import synthesize_sentence
from streamguard.anonymize.piper_vits import VITS_SAMPLE_RATE
from streamguard.anonymize.renderer import AnonymizingRenderer
from streamguard.anonymize.transcribe import compute_error_rates
from streamguard.audio.arrays import resample
from streamguard.audio.chunks import Chunk
from streamguard.audio.reader import read_mono
from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.config.preset import load_preset
from streamguard.config.system import load_system
from streamguard.engine.disguise import Disguise
from streamguard.engine.processor import render
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator
from streamguard.research.evaluation.corpus import read_corpus
from streamguard.research.evaluation.detection import DetectionScores, bootstrap_eer_interval
from streamguard.research.evaluation.disk_cache import compute_cache_key
from streamguard.research.evaluation.emotion import compute_unweighted_recall, extract_emotion_features
from streamguard.research.evaluation.plots import plot_leakage
from streamguard.research.evaluation.results import format_rate
from streamguard.research.evaluation.retrained_attacker import train_lda_backend
from streamguard.research.evaluation.saved_audio import save_and_reload
from streamguard.research.evaluation.verification import LabeledEmbeddings, TrialResults, compute_decision_threshold
from streamguard.research.leakage.metrics import ConversionEmbeddings, LeakageResult
from streamguard.runtime.parallel import map_ordered, retain_freed_memory
from streamguard.runtime.torch_device import choose_device
from streamguard.scoring.quality import compute_dnsmos, compute_pitch_correlation

SYSTEMS = ("mcadams", "disguise", "features", "units", "hidden", "logits", "blend", "blend:random", "cascade")
CLEAN = "clean"
# The training set of the attacker who retrains the verification back end.
ATTACKER_SPEAKER_COUNT, ATTACKER_CLIPS_PER_SPEAKER, ATTACKER_CLIP_LENGTH = 100, 3, 3 * ENCODER_SAMPLE_RATE
MIN_STUDIO_CLIPS = 8
TARGET_CLIP_COUNT, TARGET_TEXT_STRIDE = 20, 8


class Subset(NamedTuple):
    """Clips of the corpus. Each field has one entry per clip."""

    clips: list[np.ndarray]
    speaker_indices: np.ndarray
    labels: np.ndarray  # sex or emotion
    texts: list[str]

    @classmethod
    def from_utterances(cls, utterances, labels_by_path, clips=None):
        """`clips` replaces the audio of the utterances' files."""
        return cls(
            clips or [read_mono(utterance.path) for utterance in utterances],
            np.unique([utterance.speaker for utterance in utterances], return_inverse=True)[1],
            np.array([labels_by_path[utterance.path] for utterance in utterances]),
            [utterance.text for utterance in utterances],
        )


class Anonymizer(NamedTuple):
    fingerprint: str  # of all settings that determine the output
    anonymize_clip: Callable[[np.ndarray, str], np.ndarray]  # The second argument is a hexadecimal seed.


def read_attacker_subset(labels_by_path):
    clip_utterances, clips = [], []
    for utterances in list(read_training_speakers().values())[:ATTACKER_SPEAKER_COUNT]:
        for excerpt in np.array_split(concatenate_utterances(utterances[:2]), ATTACKER_CLIPS_PER_SPEAKER):
            clip_utterances.append(utterances[0])
            clips.append(excerpt[:ATTACKER_CLIP_LENGTH])
    return Subset.from_utterances(clip_utterances, labels_by_path, clips)


def read_subsets():
    """Return the subsets "trial", "enroll", "studio", "emotion" and "attacker"."""
    corpus_directory = get_corpus_directory()
    labels_by_path = {corpus_directory / row["path"]: row["label"] for row in read_manifest_rows()}
    test_set = read_corpus(corpus_directory, "eval")
    studio_speakers = [group for group in read_speakers("studio48k").values() if len(group) >= MIN_STUDIO_CLIPS]
    utterances_by_subset = {
        "trial": [utterance for utterance in test_set if utterance.role == "trial"],
        "enroll": [utterance for utterance in test_set if utterance.role == "enroll"],
        "studio": [utterance for group in studio_speakers for utterance in group],
        "emotion": read_corpus(corpus_directory, "emotion"),
    }
    subsets = {name: Subset.from_utterances(group, labels_by_path) for name, group in utterances_by_subset.items()}
    return subsets | {"attacker": read_attacker_subset(labels_by_path)}


def create_anonymizer(system_name):
    """Return the `Anonymizer` of the preset "disguise", or of a system `SOURCE` or `SOURCE:SPEAKER_STRATEGY`."""
    if system_name == "disguise":

        def disguise_clip(clip, seed):
            return render(Disguise(seed=int(seed, 16)), clip[:, None], ENCODER_SAMPLE_RATE)[:, 0]

        return Anonymizer(compute_cache_key(load_preset(system_name).serialize_settings()), disguise_clip)
    renderer = AnonymizingRenderer(load_system(*system_name.split(":")))

    def anonymize_clip(clip, seed):
        chunk = Chunk(0, ENCODER_SAMPLE_RATE, 0, clip[:, None], slice(0, len(clip)), track_id=seed)
        return resample(renderer.anonymize_chunk(chunk)[:, 0], VITS_SAMPLE_RATE, ENCODER_SAMPLE_RATE)

    return Anonymizer(renderer.fingerprint, anonymize_clip)


def anonymize_subsets(subsets, system_names):
    """Return the clips by system name, including `CLEAN`, and by subset name, as decoded from their cached files.

    Each clip has its own seed. All systems process a clip consecutively, so that they share its content features.
    """
    anonymizers = {name: create_anonymizer(name) for name in system_names}

    def apply_all_systems(clip):
        clip_key = compute_cache_key("", clip)[:16]
        outputs = {}
        for name, (fingerprint, anonymize_clip) in anonymizers.items():
            path = OUTPUT_DIRECTORY / "anonymized" / f"{name.replace(':', '-')}-{fingerprint[:8]}" / f"{clip_key}.flac"
            outputs[name] = read_mono(path) if path.exists() else save_and_reload(path, anonymize_clip(clip, clip_key))
        return outputs

    audio = {name: {} for name in (CLEAN, *system_names)}
    for subset_name, subset in subsets.items():
        audio[CLEAN][subset_name] = subset.clips
        clip_outputs = list(map_ordered(apply_all_systems, subset.clips, DISK_CACHE.worker_count))
        for name in system_names:
            audio[name][subset_name] = [outputs[name] for outputs in clip_outputs]
    return audio


def embed_clips(encoder, clips):
    return DISK_CACHE.map_cached(f"direct {encoder.cache_key}", encoder.embed, clips)


def synthesize_target_clip(text):
    def synthesize_clip():
        return resample(*synthesize_sentence("ljspeech", text.lower()), ENCODER_SAMPLE_RATE)

    return DISK_CACHE.get_or_compute(f"synthesis {text}", synthesize_clip)


def format_eer(trials, centroids):
    low, high = bootstrap_eer_interval(trials, centroids)
    return f"{DetectionScores.from_embeddings(trials, centroids).eer:.1%} ({low:.0%}–{high:.0%})"


class SystemEvaluator:
    """Computes the table cells of each system. `audio` is the result of `anonymize_subsets`."""

    def __init__(self, subsets, audio):
        self._subsets, self._audio = subsets, audio
        trials = subsets["trial"]
        first_clip_indices = np.unique(trials.speaker_indices, return_index=True)[1]
        self._female_mask = trials.labels[first_clip_indices] == "F"  # (speaker_count,)
        self._embed_subset = cache(self._embed_subset)

    def measure_privacy(self, system_name, encoder):
        """Return the EERs of attackers who enroll clean speech, enroll anonymized speech, and also retrain."""
        trials = self._embed_subset(encoder, system_name, "trial")
        enrollment = self._embed_subset(encoder, system_name, "enroll")
        cells = [format_eer(trials, self._compute_clean_centroids(encoder))]
        apply_lda = train_lda_backend(self._embed_subset(encoder, system_name, "attacker"))
        for attack_trials, attack_enrollment in [(trials, enrollment), (apply_lda(trials), apply_lda(enrollment))]:
            centroids = attack_enrollment.pool_by_speaker().embeddings
            cells += [format_eer(attack_trials, centroids), self._format_eers_by_sex(attack_trials, centroids)]
        return cells

    def measure_acceptance(self, system_name, encoder):
        centroids = self._compute_clean_centroids(encoder)
        threshold = compute_decision_threshold(self._embed_subset(encoder, CLEAN, "trial"), centroids)
        results = TrialResults.from_embeddings(self._embed_subset(encoder, system_name, "trial"), centroids, threshold)
        return format_rate(results.accepted, results.speaker_indices)

    def measure_utility(self, system_name, asr_model, *, with_dnsmos):
        """Return the WER, the DNSMOS, the emotion recall and the pitch correlation."""
        clean_audio, audio = self._audio[CLEAN], self._audio[system_name]
        asr_evaluator = AsrMosEvaluator(DISK_CACHE, choose_device("auto").type)
        hypotheses = asr_evaluator.transcribe_clips(audio["trial"], asr_model)
        _, wer = compute_error_rates(self._subsets["trial"].texts, hypotheses)
        dnsmos = f"{DISK_CACHE.map_cached('dnsmos', compute_dnsmos, audio['trial']).mean():.2f}" if with_dnsmos else ""
        clean_features = DISK_CACHE.map_cached("emotion", extract_emotion_features, clean_audio["emotion"])
        features = DISK_CACHE.map_cached("emotion", extract_emotion_features, audio["emotion"])
        emotions = self._subsets["emotion"]
        recall = compute_unweighted_recall(clean_features, features, emotions.labels, emotions.speaker_indices)
        correlations = DISK_CACHE.map_cached("pitch", compute_pitch_correlation, clean_audio["trial"], audio["trial"])
        return [f"{wer:.2%}", dnsmos, f"{recall:.1%}", f"{correlations.mean():.2f}"]

    def measure_leakage(self, system_name, encoder):
        """Return one `LeakageResult` per speaker group, "audiobooks" first.

        The target speech is text-to-speech in the systems' own voice. That speaker is female, and was recorded for
        LibriVox like the trials.
        """
        texts = self._subsets["enroll"].texts[::TARGET_TEXT_STRIDE][:TARGET_CLIP_COUNT]
        target_embeddings = embed_clips(encoder, [synthesize_target_clip(text) for text in texts])

        def build_conversions(subset_name):
            source = self._embed_subset(encoder, CLEAN, subset_name)
            converted = self._embed_subset(encoder, system_name, subset_name)
            speaker_masks = np.unique(source.speaker_indices)[:, None] == source.speaker_indices
            return [
                ConversionEmbeddings(
                    source.embeddings[mask], target_embeddings, converted.embeddings[mask], np.arange(mask.sum())
                )
                for mask in speaker_masks
            ]

        audiobooks = build_conversions("trial")
        groups = {
            "audiobooks": audiobooks,
            "women": list(compress(audiobooks, self._female_mask)),
            "men": list(compress(audiobooks, ~self._female_mask)),
            "studio": build_conversions("studio"),
        }
        return [LeakageResult.from_conversions(members, system_name, group) for group, members in groups.items()]

    def _embed_subset(self, encoder, system_name, subset_name):
        embeddings = embed_clips(encoder, self._audio[system_name][subset_name])
        return LabeledEmbeddings(embeddings, self._subsets[subset_name].speaker_indices)

    def _compute_clean_centroids(self, encoder):
        return self._embed_subset(encoder, CLEAN, "enroll").pool_by_speaker().embeddings

    def _format_eers_by_sex(self, trials, centroids):
        eers = []
        for speaker_mask in (self._female_mask, ~self._female_mask):
            pair_mask = np.outer(speaker_mask[trials.speaker_indices], speaker_mask)
            eers.append(DetectionScores.from_embeddings(trials, centroids, pair_mask).eer)
        return " / ".join(f"{eer:.0%}" for eer in eers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=SYSTEMS, help="NAME, FILE or NAME:random")
    add_encoders_option(parser, "evaluation encoders; EER and leakage use the first", [CAMPPLUS_TEST_NAME, "ge2e"])
    add_asr_model_option(parser)
    parser.add_argument("--figure", type=Path, default=OUTPUT_DIRECTORY / "leakage.png", help="path of the plot")
    parser.add_argument("--no-dnsmos", action="store_true", help="skip DNSMOS, which is slow and not in the paper")
    arguments = parser.parse_args()
    retain_freed_memory()
    torch.set_num_threads(1)
    subsets = read_subsets()
    audio = anonymize_subsets(subsets, arguments.systems)
    evaluator, encoders = SystemEvaluator(subsets, audio), load_named_encoders(arguments.encoders)

    rows = ([name, *evaluator.measure_privacy(name, encoders[0])] for name in audio)
    print_table(["System", "EER, ignorant", "Anonymized enrollment", "F / M", "Retrained", "F / M"], rows)

    leakage = {name: evaluator.measure_leakage(name, encoders[0]) for name in audio}
    rows = ([name, *(result.index for result in results), results[0].poster_l] for name, results in leakage.items())
    print_table(["System", *(f"Index, {result.group}" for result in leakage[CLEAN]), "L, audiobooks"], rows)
    arguments.figure.write_bytes(plot_leakage([results[0] for results in leakage.values()]))

    def compute_utility_row(name):
        acceptance = [evaluator.measure_acceptance(name, encoder) for encoder in encoders]
        utility = evaluator.measure_utility(name, ASR_MODELS[arguments.asr_model], with_dnsmos=not arguments.no_dnsmos)
        return [name, *acceptance, *utility]

    headings = ["System", *(f"Accepted by {encoder.name}" for encoder in encoders)]
    print_table([*headings, "WER", "DNSMOS", "Emotion recall", "Pitch correlation"], map(compute_utility_row, audio))


if __name__ == "__main__":
    main()
