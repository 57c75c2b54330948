"""Presets: the target encoders, the perturbation bound and the parameters of one protection method.

The presets reference in docs/ gives the range and meaning of each YAML key.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self, cast

from pydantic import Field, model_validator
from pydantic_core import to_json

from streamguard.config.constants import DATA_DIRECTORY, GUARD_BAND_COUNT, GUARD_HOPS_MS, MAX_WARP_SIZE
from streamguard.config.yaml_loader import Settings, read_yaml_mapping, resolve_path, validate_settings
from streamguard.errors import PresetError

DEFAULT_PRESET = "balanced"
DEFAULT_LIVE_PRESET = "live"
SHIFTED_PRESET, SHIFTED_GUARD_PRESET = "shifted", "live-shifted"  # Wherever a guard runs, the first means the second.
MAX_EXTRA_MARGIN_DB = 20
_MAX_ANCESTOR_COUNT = 16

# Normalized scores: the non-target mean is 0 and the encoder's threshold is 1.
MIN_SCORE = -3  # As `early_stop`, it disables early stopping.
_TargetScore = Annotated[float, Field(alias="aim", ge=MIN_SCORE, le=1)]
_StopScore = Annotated[float, Field(alias="safe", ge=MIN_SCORE, le=0.8)]

_EncoderWeight = Annotated[float, Field(ge=0.1, le=10)]
_SubspaceWeight = Annotated[float, Field(ge=0, le=3)]
_ShiftRatio = Annotated[float, Field(ge=0.55, le=1.8)]
_FormantShift = Annotated[float, Field(ge=0.75, le=1.3)] | Literal["secret"]


class ShapingConfig(Settings):
    """The shaper's time and frequency resolution, and the bounds on its gains."""

    hop_ms: float = Field(ge=2, le=16)
    bands: int = Field(default=GUARD_BAND_COUNT, ge=8, le=96)
    max_gain_db: float = Field(default=8, ge=1, le=20)
    margin_db: float = Field(ge=-20, le=12)  # Perturbation bound, relative to the masking threshold.
    max_strength: float = Field(default=1, ge=1, le=4)

    def validate_for_guard(self) -> None:
        if self.bands != GUARD_BAND_COUNT or self.hop_ms not in GUARD_HOPS_MS:
            raise ValueError(
                f"a guard needs shaping.bands {GUARD_BAND_COUNT} and a shaping.hop_ms in {GUARD_HOPS_MS}, "
                f"got {self.bands} and {self.hop_ms:g}"
            )

    def add_margin(self, extra_margin_db: float) -> Self:
        return self.model_copy(update={"margin_db": self.margin_db + extra_margin_db})


class LossWeights(Settings):
    """The terms of the perceptual loss."""

    loudness: float = Field(ge=0, le=1000)
    band_bark: float = Field(ge=0.1, le=2)  # Width of the loudness term's critical bands.
    envelope: float = Field(ge=0, le=1000)
    budget_usage_weight: Annotated[float, Field(alias="crowding", ge=0, le=1000)]


class SingleTargetConfig(Settings):
    """Applies with one target encoder, which needs a smaller perturbation."""

    # GE2E's gradient takes less time than an update with the ASR feature loss.
    max_ge2e_inner_steps: int = Field(default=50, ge=1, le=50)
    quality_weight: float = Field(default=1, gt=0, le=10)  # Scales the perceptual loss and the ASR feature loss.


class OptimizerConfig(Settings):
    """Optimization of band gains for each chunk of audio."""

    steps: int = Field(ge=1, le=2000)  # Encoder gradients in the first round.
    inner_steps: int = Field(default=1, ge=1, le=50)  # Mean updates for each gradient of the encoders.
    max_extra_rounds: Annotated[int, Field(alias="retries", ge=0, le=20)]
    target_score: _TargetScore
    stop_score: _StopScore
    early_stop_score: Annotated[float, Field(alias="early_stop", ge=MIN_SCORE, le=0.8)] = MIN_SCORE
    lowpass_probability: Annotated[float, Field(alias="telephone", ge=0, le=1)]
    asr_loss_weight: Annotated[float, Field(alias="words", ge=0, le=1000)]
    # Both are keyed by encoder name. An unlisted encoder has a weight of 1 and a subspace weight of 0.
    encoder_weights: Annotated[dict[str, _EncoderWeight], Field(alias="weights")]
    speaker_subspace_weight: Annotated[dict[str, _SubspaceWeight], Field(alias="contrast")]
    step_size_scale: Annotated[float, Field(alias="rate", gt=0, le=2)] = 1
    adam_epsilon: Annotated[float, Field(alias="damping", gt=0, le=10)] = 0.3  # Relative to the typical gradient.
    momentum: float = Field(default=0.6, ge=0, le=0.95)  # Adam's beta1.
    min_snr_db: float = Field(default=25, ge=10, le=60)  # Of the noise added before the encoders.
    warm_start_db: float = Field(default=0, ge=0, le=20)  # Scales the warm-start guard's normalized gains.
    surrogate_weight: Annotated[float, Field(alias="stand_ins", ge=0, le=20)] = 0
    formant_shift_ratio: Annotated[_FormantShift, Field(alias="formants")] = 1.0
    loss_weights: Annotated[LossWeights, Field(alias="costs")]
    single_target: SingleTargetConfig = SingleTargetConfig()
    adapt_after_s: float | None = Field(default=None, ge=30)  # If set, each speaker's gains start from a guard.
    _warp: tuple[float, ...] | None = None  # Private, so that it is never serialized.

    def with_warp(self, warp: tuple[float, ...]) -> Self:
        """Return a copy whose secret formant shift is `warp`."""
        config = self.model_copy(update={"formant_shift_ratio": "secret"})
        config._warp = warp
        return config

    @property
    def needs_warp(self) -> bool:
        return self.formant_shift_ratio == "secret" and self._warp is None

    @property
    def formant_shift(self) -> float | tuple[float, ...]:
        """One ratio, or the argument of `with_warp`."""
        shift = self._warp if self.formant_shift_ratio == "secret" else self.formant_shift_ratio
        assert shift is not None, "a secret shift requires with_warp"
        return shift


class BroadcastConfig(Settings):
    """Timing of the optimizer on a stream."""

    chunk_s: float = Field(ge=0.5, le=20)
    deadline_s: Annotated[float, Field(alias="work_s", ge=0.1, le=20)]  # Time allowed to optimize one chunk.


class EnrollmentConfig(Settings):
    """Training of a speaker's guard network."""

    steps: int = Field(ge=1, le=100_000)  # Maximum, for each encoder.
    learning_rate: float = Field(gt=0, le=0.1)
    target_score: _TargetScore
    stop_score: _StopScore
    long_term_spectrum_weight: Annotated[float, Field(alias="colour_cost", ge=0, le=1000)]
    disturbance_weight: Annotated[float, Field(alias="disturbance", ge=0, le=1000)] = 0
    noise_boost_weight: Annotated[float, Field(alias="noise_cost", ge=0, le=1000)] = 0
    max_warp_size: Annotated[float, Field(alias="warp", ge=0, le=MAX_WARP_SIZE)] = 0  # RMS of the log formant ratios.
    extra_margin_db: float = Field(default=0, ge=0, le=MAX_EXTRA_MARGIN_DB)  # Stored in the profile.
    target_pesq: float | None = Field(default=None, ge=2, le=4.5)  # None keeps the loss weights constant.
    min_pesq: float = Field(default=3.7, ge=2, le=4.5)  # Applies only with a `target_pesq`.
    # With one target, only the surrogates make the change transfer. A second real encoder does much of their job.
    single_target_surrogate_weight: float | None = Field(default=None, ge=0, le=20)
    surrogate_weight: Annotated[float, Field(alias="stand_ins", ge=0, le=20)] = 0
    speaker_subspace_weight: Annotated[dict[str, _SubspaceWeight], Field(alias="contrast")] = Field(
        default_factory=dict
    )
    loss_weights: Annotated[LossWeights, Field(alias="costs")]


class VoiceGuardConfig(Settings):
    """The two-stage additive noise attack of Voice Guard (Li et al., IJCAI 2023)."""

    epsilon: float = Field(gt=0, le=1)  # Noise bound, as a fraction of the chunk's peak.
    learning_rate: float = Field(gt=0, le=1)
    stage1_steps: Annotated[int, Field(alias="first_steps", ge=1, le=100_000)]
    stage2_steps: Annotated[int, Field(alias="second_steps", ge=1, le=100_000)]
    rounds: int = Field(ge=0, le=20)  # Of the search for alpha.
    alpha: float = Field(gt=0, le=1e6)  # Initial weight of the masking loss.
    source_repulsion_weight: Annotated[float, Field(alias="push", ge=0, le=10)]  # Lambda in Eq. 3.
    stop_score: _StopScore
    target_directory: Annotated[str | None, Field(alias="targets")] = None  # One subdirectory for each speaker.


class DisguiseConfig(Settings):
    """The ranges from which a disguise's parameters are sampled."""

    pitch: tuple[_ShiftRatio, _ShiftRatio]
    formants: tuple[_ShiftRatio, _ShiftRatio]
    color_db: Annotated[float, Field(alias="colour_db", ge=0, le=20)]  # Boost or cut of each equalizer band.


class Preset(Settings):
    """The fields that all methods share. `load_preset` returns a subclass, which adds its method's section."""

    name: str
    description: str
    encoders: tuple[str, ...] = Field(min_length=1)
    shaping: ShapingConfig

    def serialize_settings(self) -> str:
        """Return the shaping and method sections as JSON, for cache keys.

        The other methods' sections appear as null, because stored completion records hash this exact text.
        """
        values = self.model_dump(mode="json")
        return to_json({key: values.get(key) for key in ("shaping", *_SECTION_KEYS)}).decode()


class OptimizerPreset(Preset):
    """Gains optimized for each file."""

    optimizer: Annotated[OptimizerConfig, Field(alias="optimiser")]

    @model_validator(mode="after")
    def _validate_adaptation(self) -> Self:
        if self.optimizer.adapt_after_s:
            self.shaping.validate_for_guard()
        return self


class BroadcastPreset(OptimizerPreset):
    """Gains optimized chunk by chunk on a delayed stream."""

    streaming: BroadcastConfig

    @model_validator(mode="after")
    def _validate_deadline(self) -> Self:
        if self.optimizer.adapt_after_s:
            raise ValueError("optimiser.adapt_after_s is for files, and cannot be combined with a streaming section")
        deadline_s, chunk_s = self.streaming.deadline_s, self.streaming.chunk_s
        if deadline_s > chunk_s:
            raise ValueError(f"{_STREAMING_REQUIREMENT}, got work_s {deadline_s:g} and chunk_s {chunk_s:g}")
        return self


class GuardPreset(Preset):
    """Gains predicted in real time by an enrolled speaker's guard network."""

    enrollment: Annotated[EnrollmentConfig, Field(alias="enrolment")]

    @property
    def is_shifted(self) -> bool:
        return self.enrollment.max_warp_size > 0

    @model_validator(mode="after")
    def _validate_shaping(self) -> Self:
        self.shaping.validate_for_guard()
        return self


class VoiceGuardPreset(Preset):
    """Additive noise, as in the Voice Guard paper."""

    voice_guard: Annotated[VoiceGuardConfig, Field(alias="noise")]


class DisguisePreset(Preset):
    """Random pitch and formant shifts on a stream."""

    disguise: DisguiseConfig


AnyPreset = OptimizerPreset | GuardPreset | VoiceGuardPreset | DisguisePreset
PresetSource = Preset | str | os.PathLike[str]

_PRESET_CLASSES: dict[str, type[AnyPreset]] = {
    "optimiser": OptimizerPreset,
    "enrolment": GuardPreset,
    "noise": VoiceGuardPreset,
    "disguise": DisguisePreset,
}
_SECTION_KEYS = (*_PRESET_CLASSES, "streaming")
_STREAMING_REQUIREMENT = "a streaming section needs an optimiser section, and a work_s of at most chunk_s"


def list_builtin_presets() -> dict[str, Path]:
    """Return the path of each built-in preset by name."""
    return {path.stem: path for path in sorted(DATA_DIRECTORY.glob("*.yaml"))}


def load_preset(source: PresetSource = DEFAULT_PRESET) -> AnyPreset:
    """Load a preset, as the subclass that corresponds to its method section.

    Args:
        source: A built-in preset's name, the path of a YAML file, or a preset, which is returned unchanged.

    Raises:
        PresetError: The preset does not exist or is invalid.
    """
    if isinstance(source, Preset):
        return cast(AnyPreset, source)
    path = _find_preset_file(os.fspath(source), Path())
    values = _read_with_ancestors(path, ()) | {"name": path.stem}
    return validate_settings(_select_preset_class(values, path), values, path)


def load_stream_preset(source: PresetSource) -> AnyPreset:
    """Like `load_preset`, but "shifted" gives its guard preset."""
    return load_preset(SHIFTED_GUARD_PRESET if source == SHIFTED_PRESET else source)


def load_guard_preset(source: PresetSource) -> GuardPreset:
    """Like `load_stream_preset`, but raise PresetError for a preset of another method."""
    preset = load_stream_preset(source)
    if not isinstance(preset, GuardPreset):
        raise PresetError(
            f"the preset {preset.name} uses no guard: choose live, live-fast, shifted or one that extends live"
        )
    return preset


def load_disguise_preset(source: PresetSource) -> DisguisePreset:
    """Like `load_preset`, but raise PresetError for a preset of another method."""
    preset = load_preset(source)
    if not isinstance(preset, DisguisePreset):
        raise PresetError(f"the preset {preset.name} has no disguise section: choose disguise or one that extends it")
    return preset


def _select_preset_class(values: dict[str, Any], path: Path) -> type[AnyPreset]:
    method_keys = [key for key in _PRESET_CLASSES if key in values]
    if len(method_keys) != 1:
        # Validate the other keys first, so that a misspelled section is reported as an unknown key.
        validate_settings(Preset, {key: value for key, value in values.items() if key not in _SECTION_KEYS}, path)
        raise PresetError(
            f"{path}: a preset has exactly one of the sections optimiser, enrolment, noise and disguise, "
            f"got {' and '.join(method_keys) or 'none'}"
        )
    preset_class = _PRESET_CLASSES[method_keys[0]]
    if "streaming" not in values:
        return preset_class
    if preset_class is not OptimizerPreset:
        raise PresetError(f"{path}: {_STREAMING_REQUIREMENT}")
    return BroadcastPreset


def _find_preset_file(name: str, base_directory: Path) -> Path:
    builtin_paths = list_builtin_presets()
    path = builtin_paths.get(name, base_directory / name)
    if not path.is_file():
        raise PresetError(f"no preset {name!r}: expected a YAML file or one of {', '.join(builtin_paths)}")
    return path


def _read_with_ancestors(path: Path, descendant_paths: tuple[Path, ...]) -> dict[str, Any]:
    """Read a preset file and merge it over the chain of presets that it extends."""
    if path.resolve() in descendant_paths:
        raise PresetError(f"{path}: extends: the preset extends itself")
    if len(descendant_paths) > _MAX_ANCESTOR_COUNT:
        raise PresetError(f"{descendant_paths[0]}: extends: the chain has more than {_MAX_ANCESTOR_COUNT} presets")
    values = read_yaml_mapping(path)
    _resolve_relative_paths(values, path.parent)
    if "extends" not in values:
        return values
    parent_path = _find_preset_file(str(values.pop("extends")), path.parent)
    parent_values = _read_with_ancestors(parent_path, (*descendant_paths, path.resolve()))
    return dict(_merge_values(parent_values, values))


def _merge_values(inherited: Any, override: Any) -> Any:
    """Merge mappings recursively. Any other `override` replaces `inherited`, unless it is None."""
    if not (isinstance(inherited, dict) and isinstance(override, dict)):
        return inherited if override is None else override
    return inherited | {key: _merge_values(inherited.get(key), value) for key, value in override.items()}


def _resolve_relative_paths(values: dict[str, Any], base_directory: Path) -> None:
    """Resolve the paths in `values` against the directory of the file that contains them, in place."""
    if isinstance(values.get("encoders"), list):
        values["encoders"] = [_resolve_encoder(str(encoder), base_directory) for encoder in values["encoders"]]
    noise_section = values.get("noise")
    if isinstance(noise_section, dict) and noise_section.get("targets"):
        noise_section["targets"] = str(resolve_path(noise_section["targets"], base_directory))


def _resolve_encoder(encoder: str, base_directory: Path) -> str:
    is_path = encoder.lower().endswith(".onnx") or "/" in encoder
    return str(resolve_path(encoder, base_directory)) if is_path else encoder
