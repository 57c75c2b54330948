"""Anonymization systems: the configuration of each method of `streamguard anonymize`."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from streamguard.config.constants import DATA_DIRECTORY
from streamguard.config.yaml_loader import Settings, read_yaml_mapping, resolve_path, validate_settings
from streamguard.errors import PresetError

SYSTEMS_DIRECTORY = DATA_DIRECTORY / "systems"
DEFAULT_SYSTEM = "blend"
DEFAULT_EVALUATION_ENCODERS = ("ge2e",)  # They score the anonymized speech.

_SETTING_KEYS = ("bottleneck", "pitch", "recogniser", "speaker", "mcadams")


class HubModelConfig(Settings):
    """A model on the Hugging Face hub."""

    repository: str
    revision: str = "main"


class BottleneckConfig(Settings):
    """The input features and the size of a prior encoder. Weights are valid only for the values they were trained with.

    Weight files store this model's JSON as metadata, so its keys and their order cannot change.
    """

    model: HubModelConfig
    layers: Annotated[tuple[int, ...], Field(min_length=1)] | Literal["logits"]
    units: int = Field(default=0, ge=0, le=10_000)  # Size of the k-means codebook; 0 for no quantization.
    width: int = Field(ge=16, le=2048)
    blocks: int = Field(ge=1, le=48)


class _BaseSystem(Settings):
    name: str
    description: str

    def serialize_settings(self) -> str:
        """Return the settings as JSON, for cache keys, without the name, the description and the weights path.

        The other method's keys appear as null, because stored completion records hash this exact text.
        """
        values = self.model_dump(mode="json")
        return to_json({key: values.get(key) for key in _SETTING_KEYS}).decode()


class ResynthesisSystem(_BaseSystem):
    """Resynthesis of the speech from content features, in the voice of a pseudo-speaker."""

    bottleneck: BottleneckConfig
    weights_path: Annotated[Path, Field(alias="weights")]
    keep_pitch: Annotated[bool, Field(alias="pitch")] = False
    asr_model: Annotated[HubModelConfig | None, Field(alias="recogniser")] = None  # Set for an ASR and TTS cascade.
    speaker: Literal["fixed", "random"] = "fixed"


class McAdamsSystem(_BaseSystem):
    """Formant warping by the McAdams coefficient: baseline B2 of the VoicePrivacy challenge."""

    # Neither has an effect on this method, but stored files may contain both keys.
    keep_pitch: Annotated[bool, Field(alias="pitch")] = False
    asr_model: Annotated[HubModelConfig | None, Field(alias="recogniser")] = None

    speaker: Literal["fixed", "random"] = "fixed"
    coefficient_range: Annotated[tuple[float, float], Field(alias="mcadams")]

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        low, high = self.coefficient_range
        if not 0.3 <= low <= high <= 0.95:
            raise ValueError(f"mcadams is a range within 0.3 to 0.95, got {low:g} to {high:g}")
        return self


System = ResynthesisSystem | McAdamsSystem
SystemSource = System | str | os.PathLike[str]


def list_builtin_systems() -> dict[str, Path]:
    """Return the path of each built-in system by name."""
    return {path.stem: path for path in sorted(SYSTEMS_DIRECTORY.glob("*.yaml"))}


def is_system_source(name: str) -> bool:
    """Return whether `name` is a built-in system or has a YAML suffix. The file is not read."""
    return name in list_builtin_systems() or Path(name).suffix.lower() in (".yaml", ".yml")


def load_system(source: SystemSource = DEFAULT_SYSTEM, speaker: str | None = None) -> System:
    """Load an anonymization system, as the class that corresponds to its keys.

    Args:
        source: A built-in system's name, the path of a YAML file, or a system.
        speaker: "fixed" or "random", to override the system's pseudo-speaker strategy.

    Raises:
        PresetError: The system does not exist or is invalid.
    """
    if isinstance(source, System):
        path, values = Path(source.name), source.model_dump()
    else:
        path = _find_system_file(os.fspath(source))
        values = read_yaml_mapping(path) | {"name": path.stem}
        if "weights" in values:
            values["weights"] = resolve_path(values["weights"], path.absolute().parent)
    if speaker:
        values["speaker"] = speaker
    return validate_settings(_select_system_class(values, path), values, path)


def _find_system_file(name: str) -> Path:
    builtin_paths = list_builtin_systems()
    path = builtin_paths.get(name, Path(name))
    if not path.is_file():
        raise PresetError(f"no system {name!r}: expected a YAML file or one of {', '.join(builtin_paths)}")
    return path


def _select_system_class(values: dict[str, Any], path: Path) -> type[System]:
    method_keys = [key for key in ("bottleneck", "weights", "mcadams") if key in values]
    if method_keys == ["bottleneck", "weights"]:
        return ResynthesisSystem
    if method_keys == ["mcadams"]:
        return McAdamsSystem
    # Validate the other keys first, so that a misspelled one is reported as an unknown key.
    other_values = {key: value for key, value in values.items() if key not in (*_SETTING_KEYS, "weights")}
    validate_settings(_BaseSystem, other_values, path)
    raise PresetError(
        f"{path}: a system has either a bottleneck and its weights, or mcadams, "
        f"got {' and '.join(method_keys) or 'none of these keys'}"
    )
