"""The entry point of `streamguard audit-asr`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from streamguard_kernels.jit import Floats

from streamguard.config.constants import ENCODER_SAMPLE_RATE
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import load_encoder, load_required_encoders
from streamguard.errors import UsageError
from streamguard.research.ghostvec import extraction
from streamguard.research.ghostvec.asr_model import SPEAKER_TOKEN_PATTERN, AuditedModel
from streamguard.research.ghostvec.audit_result import (
    GENUINE,
    RAW,
    REAL_SPEECH,
    RECENTERED,
    REPAIRED,
    TEMPLATE_ONLY,
    AuditResult,
    EvaluatorEmbeddings,
)
from streamguard.research.ghostvec.speakers import AuditSpeakers, slice_clips, validate_template_count
from streamguard.research.ghostvec.steps import CachedAuditSteps, ClipsBySpeaker
from streamguard.research.ghostvec.synthesis import EmbeddingSynthesizer
from streamguard.runtime.optional_dependencies import require_extra
from streamguard.runtime.torch_device import choose_device

logger = logging.getLogger(__name__)

_CLIPS_PER_TEMPLATE = 4
_ENROLLMENT_CLIP_COUNT = 4
_MAX_SENTENCE_COUNT, _MAX_SENTENCE_S = 10, 4
_MAX_CALIBRATION_SPEAKERS = 100
_SAME_SPEAKER_COSINE = 0.92  # between two GE2E centroids


@dataclass(frozen=True)
class AuditConfig:
    """The options of `streamguard audit-asr`."""

    model: str  # a directory or a hub name
    output_directory: Path
    reference_corpus: Path | None = None  # real speech of the model's speakers
    template_corpus: Path | None = None  # speech of other speakers
    speakers: Sequence[str] = ()
    speaker_token_pattern: str = SPEAKER_TOKEN_PATTERN
    run_count: int = 20  # GhostVecs per speaker
    evaluation_encoders: Sequence[str] = ()  # default: ge2e
    device: str = "auto"


@dataclass(frozen=True)
class _TemplateEmbeddings:
    names: list[str]
    by_asr_model: Floats  # (speakers, clips, size)
    by_ge2e: Floats  # (speakers, clips, size), of the same clips


def run_audit(config: AuditConfig) -> AuditResult:
    """Extract GhostVecs from `config.model`, and repair, synthesize and verify them as far as the corpora allow.

    Raises:
        UsageError: If an option is invalid. Options are validated before the extraction starts.
    """
    _validate_config(config)
    device, run_count = choose_device(config.device), config.run_count
    model = AuditedModel(config.model, config.speaker_token_pattern, device)
    speakers = AuditSpeakers.from_corpora(
        model.speaker_token_ids, config.speakers, config.reference_corpus, config.template_corpus
    )
    evaluation_encoders = load_required_encoders(config.evaluation_encoders or ["ge2e"])
    steps = CachedAuditSteps(model, config.output_directory, device)
    result = AuditResult(config.model, speakers.audited_names)

    for name in speakers.audited_names:
        logger.info("Extracting GhostVecs of %s", name)
        result.embeddings[RAW][name], result.step_counts[name] = steps.extract_ghostvecs(name, run_count)
    real_clips = {
        name: slice_clips(reference.trial_speech, run_count, model.window_length)
        for name, reference in speakers.references.items()
    }
    result.embeddings[GENUINE] = {name: steps.embed_with_asr_model(clips) for name, clips in real_clips.items()}
    if not speakers.templates:
        return result

    logger.info("Embedding %d template speakers", len(speakers.templates))
    templates = _embed_templates(speakers, steps, model.window_length)
    template_means = templates.by_asr_model.mean(axis=1)
    recentered = extraction.recenter_ghostvecs(result.compute_speaker_means(RAW), template_means)
    template_indices = extraction.find_nearest_templates(recentered, template_means)
    for speaker_index, name in enumerate(speakers.audited_names):
        template_name = templates.names[template_indices[speaker_index]]
        template_clips = slice_clips(speakers.templates[template_name], run_count, model.window_length)
        template = steps.embed_with_asr_model(template_clips)
        result.nearest_templates[name] = template_name
        result.embeddings[TEMPLATE_ONLY][name] = template
        result.embeddings[REPAIRED][name] = extraction.repair_ghostvecs(result.embeddings[RAW][name], template)
        result.embeddings[RECENTERED][name] = np.tile(recentered[speaker_index], (run_count, 1))

    logger.info("Synthesizing speech")
    template_speech = [speakers.templates[name] for name in templates.names]
    sentence_length = min(_MAX_SENTENCE_S * ENCODER_SAMPLE_RATE, model.window_length)
    sentence_count = min(_MAX_SENTENCE_COUNT, run_count)
    sentences = [np.resize(speech, sentence_length) for speech in template_speech[:sentence_count]]
    synthesizer = EmbeddingSynthesizer(templates.by_asr_model, templates.by_ge2e, sentences, device)
    clips_by_condition = {
        condition: steps.synthesize_clips(synthesizer, condition, embeddings, sentence_count)
        for condition, embeddings in result.embeddings.items()
    }
    result.cer = steps.compute_cer(sentences, clips_by_condition)
    if len(speakers.references) < 2:  # Verification requires non-target trials.
        return result

    stride = math.ceil(run_count / sentence_count)
    clips_by_condition[REAL_SPEECH] = {name: clips[::stride] for name, clips in real_clips.items()}
    calibration_speech = template_speech[:_MAX_CALIBRATION_SPEAKERS]
    for encoder in evaluation_encoders:
        logger.info("Scoring with %s", encoder.name)
        result.evaluator_embeddings[encoder.name] = _embed_for_verification(
            encoder, steps, speakers, clips_by_condition, calibration_speech
        )
    return result


def _validate_config(config: AuditConfig) -> None:
    require_extra("audit-asr", "transformers", "sklearn", "jiwer", "matplotlib")
    for corpus_path in (config.reference_corpus, config.template_corpus):
        if corpus_path and config.output_directory.resolve().is_relative_to(corpus_path.resolve()):
            raise UsageError(
                f"-o {config.output_directory} is inside the corpus {corpus_path}, where it would be read as a "
                "speaker: choose another output directory"
            )


def _embed_templates(speakers: AuditSpeakers, steps: CachedAuditSteps, window_length: int) -> _TemplateEmbeddings:
    """Embed the template speakers, except those that GE2E matches to an audited speaker."""
    ge2e = load_encoder("ge2e")
    audited_centroids = [
        steps.compute_centroid(ge2e, [reference.enrollment_speech, reference.trial_speech])
        for reference in speakers.references.values()
    ]
    clips_by_speaker = {}
    for name, speech in speakers.templates.items():
        clips = slice_clips(speech, _CLIPS_PER_TEMPLATE, window_length)
        centroid = steps.compute_centroid(ge2e, clips)
        if all(centroid @ audited_centroid < _SAME_SPEAKER_COSINE for audited_centroid in audited_centroids):
            clips_by_speaker[name] = clips
    validate_template_count(len(clips_by_speaker))
    return _TemplateEmbeddings(
        names=list(clips_by_speaker),
        by_asr_model=np.array([steps.embed_with_asr_model(clips) for clips in clips_by_speaker.values()]),
        by_ge2e=np.array([steps.embed_with_encoder(ge2e, clips) for clips in clips_by_speaker.values()]),
    )


def _embed_for_verification(
    encoder: Encoder,
    steps: CachedAuditSteps,
    speakers: AuditSpeakers,
    clips_by_condition: dict[str, ClipsBySpeaker],
    calibration_speech: list[Floats],
) -> EvaluatorEmbeddings:
    centroids = [
        steps.compute_centroid(encoder, np.array_split(reference.enrollment_speech, _ENROLLMENT_CLIP_COUNT))
        for reference in speakers.references.values()
    ]
    trials = {
        condition: np.array([steps.embed_with_encoder(encoder, clips) for clips in clips_by_speaker.values()])
        for condition, clips_by_speaker in clips_by_condition.items()
    }
    calibration_pairs = [steps.embed_with_encoder(encoder, np.array_split(speech, 2)) for speech in calibration_speech]
    return EvaluatorEmbeddings(np.array(centroids), trials, np.array(calibration_pairs))
