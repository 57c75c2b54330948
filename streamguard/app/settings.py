"""The presets, the profile and the model options that the page works with."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from streamguard.config.preset import (
    AnyPreset,
    BroadcastPreset,
    DisguisePreset,
    GuardPreset,
    list_builtin_presets,
    load_preset,
)
from streamguard.config.profile import get_default_profile_path, load_profile
from streamguard.encoders.config import load_catalog
from streamguard.encoders.loading import get_encoder_name, select_encoders
from streamguard.errors import ProfileError, UsageError
from streamguard.runtime.model_store import get_weights_path

_DEFAULT_FILE_PRESETS = ("balanced", "transparent", "strong", "max", "shifted")
_DEFAULT_GUARD_PRESETS = ("live",)
_DEFAULT_STREAM_PRESETS = ("broadcast", "disguise")


@dataclass(frozen=True)
class PresetChoice:
    source: str  # a built-in name or a YAML path
    preset: AnyPreset

    @property
    def needs_profile(self) -> bool:
        return isinstance(self.preset, GuardPreset)

    @property
    def supports_files(self) -> bool:
        return not isinstance(self.preset, BroadcastPreset | DisguisePreset)

    @property
    def supports_streams(self) -> bool:
        return self.needs_profile or not self.supports_files


@dataclass(frozen=True)
class AppSettings:
    choices: dict[str, PresetChoice]  # by preset name, in display order
    profile_path: Path
    encoders: tuple[str, ...]
    excluded_encoders: tuple[str, ...]
    device: str

    @classmethod
    def from_options(
        cls,
        preset_sources: Sequence[str] = (),
        profile_path: Path | None = None,
        encoders: Sequence[str] = (),
        excluded_encoders: Sequence[str] = (),
        device: str = "auto",
    ) -> Self:
        """Validate the command's options. `preset_sources` replace the default presets of their kind.

        Raises:
            UsageError: A preset or an encoder is unknown, or two presets have the same name.
        """
        requested = [PresetChoice(source, load_preset(source)) for source in preset_sources]
        groups = {
            _DEFAULT_FILE_PRESETS: [choice for choice in requested if not choice.supports_streams],
            _DEFAULT_GUARD_PRESETS: [choice for choice in requested if choice.needs_profile],
            _DEFAULT_STREAM_PRESETS: [choice for choice in requested if not choice.supports_files],
        }
        choices = [
            choice
            for default_names, group in groups.items()
            for choice in group or [PresetChoice(name, load_preset(name)) for name in default_names]
        ]
        names = [choice.preset.name for choice in choices]
        if len(set(names)) < len(names):
            raise UsageError(f"preset names must be unique, got {', '.join(names)}")
        for source in (*encoders, *excluded_encoders):
            get_encoder_name(source)  # Raises for an unknown encoder.
        profile_path = profile_path or get_default_profile_path()
        choices_by_name = dict(zip(names, choices, strict=True))
        return cls(choices_by_name, profile_path, tuple(encoders), tuple(excluded_encoders), device)

    @property
    def enrollment_preset(self) -> AnyPreset:
        return next(choice.preset for choice in self.choices.values() if choice.needs_profile)

    def get_choice(self, name: str, *, for_stream: bool = False) -> PresetChoice:
        """Return an offered preset. A request can name no other, since the library would read a name as a path."""
        choice = self.choices.get(name)
        if choice is None or not (choice.supports_streams if for_stream else choice.supports_files):
            raise UsageError(f"the preset {name!r} is not offered for {'streams' if for_stream else 'files'}")
        return choice

    def describe_presets(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "description": choice.preset.description,
                "is_builtin": choice.source in list_builtin_presets(),
                "needs_profile": choice.needs_profile,
                "supports_files": choice.supports_files,
                "supports_streams": choice.supports_streams,
                "download_mb": 0 if choice.needs_profile else self._sum_missing_megabytes(choice.preset),
            }
            for name, choice in self.choices.items()
        ]

    def describe_profile(self) -> dict[str, Any] | None:
        """Return the coverage of the saved profile or the error that loading it raises, or None if there is none."""
        if not self.profile_path.exists():
            return None
        try:
            encoders = load_profile(self.profile_path).encoders
        except ProfileError as error:
            return {"encoders": [], "error": str(error)}
        return {"encoders": [{"name": entry.name, "protected": entry.protected} for entry in encoders], "error": None}

    def _sum_missing_megabytes(self, preset: AnyPreset) -> float:
        names = select_encoders(preset.encoders, self.encoders, self.excluded_encoders)
        return sum(
            config.source.megabytes
            for name, config in load_catalog().items()
            if name in names and config.source and not get_weights_path(name, config.source).exists()
        )
