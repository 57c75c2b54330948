"""The entry point of `streamguard evaluate`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from streamguard import __version__
from streamguard.config.preset import DEFAULT_PRESET, AnyPreset, BroadcastPreset, DisguisePreset, load_preset
from streamguard.encoders import loading
from streamguard.encoders.encoder import Encoder
from streamguard.errors import UsageError
from streamguard.research.conversion.factory import Cloner, load_cloner
from streamguard.research.evaluation.asr_mos import AsrMosEvaluator
from streamguard.research.evaluation.clone_generator import CloneGenerator
from streamguard.research.evaluation.corpus import read_corpus
from streamguard.research.evaluation.disk_cache import DiskCache, compute_cache_key
from streamguard.research.evaluation.preset_runner import PresetRunner
from streamguard.research.evaluation.purifier.dataset import PurifierConfig, select_training_clips
from streamguard.research.evaluation.references import validate_reference_duration
from streamguard.research.evaluation.results import Table, write_results
from streamguard.research.evaluation.results_builder import CLEAN_CONDITION, ResultsBuilder
from streamguard.research.evaluation.split import DEFAULT_MAX_TRIALS, EvaluationSplit, build_split
from streamguard.research.evaluation.verification_evaluator import CHANNELS, VerificationEvaluator
from streamguard.runtime.optional_dependencies import require_extra
from streamguard.runtime.parallel import get_cpu_count
from streamguard.runtime.torch_device import choose_device, partition_threads

logger = logging.getLogger(__name__)

_PACKAGES = ("av", "jiwer", "librosa", "pesq", "pyloudnorm", "pyrnnoise", "pystoi", "speechmos", "transformers")


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of `streamguard evaluate`."""

    corpus_path: Path  # a directory or a manifest
    output_directory: Path
    split: str | None = None
    speakers: Sequence[str] = ()  # default: all
    max_trials: int = DEFAULT_MAX_TRIALS  # per speaker
    presets: Sequence[str] = ()
    encoders: Sequence[str] = ()  # target encoders; default: each preset's own
    excluded_encoders: Sequence[str] = ()
    profile_directory: Path | None = None
    renders_files: bool = False  # for guard presets
    evaluation_encoders: Sequence[str] = ()  # default: the first preset's target encoders
    channels: Sequence[str] = ()  # default: "direct"
    cloners: Sequence[str] = ()
    reference_durations_s: Sequence[int] = ()  # default: each reference is one trial
    purifier: PurifierConfig = field(default_factory=PurifierConfig)
    asr_mos_metrics: bool = False
    noise_control: bool = True
    seed: int = 0
    device: str = "auto"


def run_evaluation(config: EvaluationConfig) -> tuple[list[Table], list[Path]]:
    """Protect the corpus with each preset, measure the results and write them to `config.output_directory`.

    Returns:
        The result tables, and the paths of the Markdown, HTML and CSV files.

    Raises:
        UsageError: If an option is invalid. Options are validated before any audio is protected.
    """
    _validate_config(config)
    device = choose_device(config.device)
    channels = config.channels or ["direct"]
    presets = _load_presets(config.presets or [DEFAULT_PRESET])
    utterances = read_corpus(config.corpus_path, config.split)
    target_encoder_sets, evaluation_encoders = _load_encoders(config, presets)
    cloners = [load_cloner(name, device) for name in config.cloners]
    split = build_split(utterances, config.speakers, config.max_trials)
    validate_reference_duration(split.trials, max(config.reference_durations_s, default=0))
    purifier_clips = []
    if "purify" in channels:
        evaluation_speakers = {utterance.speaker for utterance in utterances}
        purifier_clips = select_training_clips(config.purifier, config.corpus_path, evaluation_speakers)

    runner = PresetRunner(
        split, config.output_directory, channels, config.seed, device, config.profile_directory, config.renders_files
    )
    protected_sets = []
    for preset, encoders in zip(presets, target_encoder_sets, strict=True):
        protected = runner.apply_preset(preset, encoders)
        purifier = runner.train_purifier(preset, encoders, purifier_clips, config.purifier) if purifier_clips else None
        protected_sets.append(replace(protected, purifier=purifier))
    with partition_threads(device, get_cpu_count()) as worker_count:
        cache = DiskCache(config.output_directory / "cache", worker_count)
        builder = ResultsBuilder(
            VerificationEvaluator(split, evaluation_encoders, cache),
            CloneGenerator(split, config.output_directory, config.seed, worker_count),
            AsrMosEvaluator(cache, device.type) if config.asr_mos_metrics else None,
        )
        for protected in protected_sets:
            logger.info("Measuring %s", protected.name)
            builder.add_quality(protected)
            builder.add_channels(protected, channels, noise_control=config.noise_control)
            for cloner in cloners:
                logger.info("Cloning the output of %s with %s", protected.name, cloner.name)
                builder.add_clones(protected, cloner, channels, config.reference_durations_s)

    all_encoders = [encoder for encoders in [*target_encoder_sets, evaluation_encoders] for encoder in encoders]
    run_table = _build_run_table(split, config.seed, all_encoders, cloners)
    tables = [run_table, *builder.tables]
    run_key = compute_cache_key(f"{config} {presets} {run_table.rows}")
    return tables, write_results(config.output_directory / f"results-{run_key[:8]}", tables, builder.records)


def _validate_config(config: EvaluationConfig) -> None:
    require_extra("evaluate", *_PACKAGES)
    if unknown := [name for name in config.channels if name not in CHANNELS]:
        raise UsageError(f"unknown channel {', '.join(unknown)}: --channel must be one of {', '.join(CHANNELS)}")
    if config.reference_durations_s and not config.cloners:
        raise UsageError("--reference-seconds requires a --cloner")
    if config.purifier != PurifierConfig() and "purify" not in config.channels:
        raise UsageError("the --purifier options require --channel purify")
    for corpus_path in filter(None, [config.corpus_path, config.purifier.corpus_path]):
        if config.output_directory.resolve().is_relative_to(corpus_path.resolve()):
            raise UsageError(
                f"-o {config.output_directory} is inside the corpus {corpus_path}, where it would be read as a "
                "speaker: choose another output directory"
            )


def _load_presets(sources: Sequence[str]) -> list[AnyPreset]:
    presets = [load_preset(source) for source in sources]
    names = [preset.name for preset in presets]
    if CLEAN_CONDITION in names or len(set(names)) < len(names):
        raise UsageError(f"preset names must be unique and differ from {CLEAN_CONDITION!r}, got {', '.join(names)}")
    for preset in presets:
        if isinstance(preset, BroadcastPreset | DisguisePreset):
            raise UsageError(f"preset {preset.name} is for streams only: evaluate does not support it")
    return presets


def _load_encoders(config: EvaluationConfig, presets: list[AnyPreset]) -> tuple[list[list[Encoder]], list[Encoder]]:
    """Return the target encoders of each preset, and the evaluation encoders."""
    target_sources = [
        loading.select_encoders(preset.encoders, config.encoders, config.excluded_encoders) for preset in presets
    ]
    # An encoder that has several roles is loaded several times, and would log its notes each time.
    with _suppress_duplicate_messages(logging.getLogger(loading.__name__)):
        target_encoder_sets = [loading.load_required_encoders(sources) for sources in target_sources]
        if config.evaluation_encoders:
            return target_encoder_sets, loading.load_required_encoders(config.evaluation_encoders)
    return target_encoder_sets, target_encoder_sets[0]


@contextmanager
def _suppress_duplicate_messages(source_logger: logging.Logger) -> Iterator[None]:
    logged_messages: set[str] = set()

    def is_new_message(record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in logged_messages
        logged_messages.add(record.getMessage())
        return is_new

    source_logger.addFilter(is_new_message)
    try:
        yield
    finally:
        source_logger.removeFilter(is_new_message)


def _build_run_table(split: EvaluationSplit, seed: int, encoders: list[Encoder], cloners: list[Cloner]) -> Table:
    """Return the table of the models used. Its title, note and headings are released as JSON."""
    measured_speaker_count = len({clip.speaker_index for clip in split.trials})
    enrolled_speaker_count = len({clip.speaker_index for clip in split.enrollment})
    note = (
        f"streamguard {__version__}, seed {seed}: {len(split.trials)} trials of {measured_speaker_count} "
        f"speakers, identified among {enrolled_speaker_count}."
    )
    encoder_digests = {encoder.name: encoder.weights_digest for encoder in encoders}
    models = [(name, "encoder", digest) for name, digest in encoder_digests.items()]
    models += [(cloner.name, "cloner", cloner.weights_digest) for cloner in cloners]
    rows = [{"Model": name, "As": role, "SHA-256 or revision": digest} for name, role, digest in models]
    return Table("This run", note, rows)
