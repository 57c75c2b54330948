"""Creates the renderer for a preset and its options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from streamguard.config.preset import (
    DEFAULT_LIVE_PRESET,
    DEFAULT_PRESET,
    DisguisePreset,
    GuardPreset,
    PresetSource,
    VoiceGuardPreset,
    list_builtin_presets,
    load_preset,
    load_stream_preset,
)
from streamguard.config.profile import ProfileSource, load_preset_profile
from streamguard.encoders.config import load_catalog
from streamguard.encoders.loading import EncoderSource, load_encoders, select_encoders
from streamguard.encoders.profile_encoders import load_profile_encoders
from streamguard.errors import UsageError
from streamguard.protection.renderers.base import Renderer
from streamguard.protection.renderers.profile import ProfileRenderer
from streamguard.runtime.asr_weights import fetch_asr_weights
from streamguard.runtime.device_setting import set_requested_device

_SourceT = TypeVar("_SourceT")


def create_renderer(
    preset: PresetSource | None = None,
    *,
    profile: ProfileSource = None,
    encoders: Sequence[EncoderSource] = (),
    exclude: Sequence[str] = (),
    seed: int = 0,
    device: str = "auto",
) -> Renderer[Any]:
    """Return the renderer of the preset's method, with its models loaded.

    The arguments are those of `streamguard.Protector`, whose `without` is `exclude` here.

    Raises:
        UsageError: The preset is a disguise, it takes no `profile`, or `seed` is negative.
    """
    set_requested_device(device)
    if seed < 0:
        raise UsageError(f"the seed must not be negative, got {seed}")
    config = (
        load_preset(preset or DEFAULT_PRESET) if profile is None else load_stream_preset(preset or DEFAULT_LIVE_PRESET)
    )
    if isinstance(config, GuardPreset):
        loaded_profile = load_preset_profile(profile, config)
        loaded_encoders, unavailable_encoders = load_profile_encoders(loaded_profile, encoders, exclude)
        return ProfileRenderer(config, loaded_profile, loaded_encoders, unavailable_encoders, seed=seed, device=device)
    if isinstance(config, DisguisePreset):
        raise UsageError(f"the preset {config.name} is for live and pipe: for files, use `streamguard anonymize`")
    if profile is not None:
        raise UsageError(
            f"the preset {config.name} uses no profile: choose live, live-fast or shifted, or omit the profile"
        )

    # The imports below load torch, which takes a second and which a profile may not need.
    from streamguard.runtime.torch_device import choose_device

    torch_device = choose_device(device)
    loaded_encoders, unavailable_encoders = load_encoders(select_encoders(config.encoders, encoders, exclude))
    if isinstance(config, VoiceGuardPreset):
        from streamguard.research.voice_guard.renderer import VoiceGuardRenderer

        return VoiceGuardRenderer(config, loaded_encoders, unavailable_encoders, seed=seed, device=torch_device)

    from streamguard.protection.renderers.adaptive import AdaptiveRenderer
    from streamguard.protection.renderers.optimizer import OptimizerRenderer

    asr_weights = fetch_asr_weights() if config.optimizer.asr_loss_weight else None
    renderer_class = AdaptiveRenderer if config.optimizer.adapt_after_s else OptimizerRenderer
    return renderer_class(config, loaded_encoders, unavailable_encoders, asr_weights, seed=seed, device=torch_device)


def resolve_source(source: _SourceT) -> _SourceT | str:
    """Make a preset or encoder path absolute, for workers with another working directory. Others are unchanged."""
    if not isinstance(source, str | Path):
        return source
    is_builtin = source in list_builtin_presets() or source in load_catalog()
    if is_builtin or not Path(source).exists():
        return source
    return str(Path(source).absolute())
