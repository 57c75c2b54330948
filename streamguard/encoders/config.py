"""Configuration of a speaker encoder, and the catalog of built-in encoders.

The serialized form of these models determines the export file names, and therefore the paths of saved calibrations.
Keep the field order and the released keys.
"""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self, TypeVar

from pydantic import Field, model_validator

from streamguard.config.yaml_loader import Settings, read_yaml_mapping, validate_settings
from streamguard.runtime.model_store import ModelSource

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

Score = TypeVar("Score", float, "np.ndarray", "Tensor")


class FrontEndConfig(Settings):
    """Feature extraction from 16 kHz samples in ±1 to the input of an ONNX graph."""

    kind: Literal["fbank", "waveform"]
    scale: float = Field(default=1, gt=0)  # Multiplies the samples.
    bins: int = Field(default=80, ge=8, le=128)  # fbank: number of mel filters.
    window: Literal["povey", "hamming", "hanning"] = "povey"
    subtract_mean: bool = True  # fbank: subtract the mean over time.
    bins_first: bool = False  # fbank: output (batch, bins, frames).
    standardize: Annotated[bool, Field(alias="standardise")] = False  # waveform: zero mean and unit variance.
    channel_axis: bool = False  # waveform: output (batch, 1, samples).

    def __str__(self) -> str:
        samples = "16 kHz samples " + ("in ±1" if self.scale == 1 else f"×{self.scale:g}")
        if self.kind == "waveform":
            return samples + (", standardized" if self.standardize else "")
        mean = "mean subtracted" if self.subtract_mean else "mean not subtracted"
        return f"{self.bins} Kaldi filter banks of {samples}, {self.window.title()} window, {mean}"


class Calibration(Settings):
    """Statistics of an encoder's cosine scores on non-target trials.

    Attributes:
        nontarget_mean: Mean cosine between a recording and the centroid of another speaker.
        threshold: Decision threshold: the cosine at a false acceptance rate of 1%.
        source: Description of the speech that was scored.
    """

    nontarget_mean: Annotated[float, Field(alias="stranger", ge=-1, le=1)]
    threshold: float = Field(ge=-1, le=1)
    source: Annotated[str, Field(alias="basis")]

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.threshold <= self.nontarget_mean:
            raise ValueError(f"threshold must exceed stranger, got {self.threshold:g} and {self.nontarget_mean:g}")
        return self

    def normalize_score(self, cosine: Score) -> Score:
        """Map a cosine to the scale on which the non-target mean is 0 and the threshold is 1."""
        normalized: Score = (cosine - self.nontarget_mean) / (self.threshold - self.nontarget_mean)
        return normalized

    def denormalize_score(self, normalized_score: Score) -> Score:
        """Return the cosine that `normalize_score` maps to `normalized_score`."""
        cosine: Score = self.nontarget_mean + normalized_score * (self.threshold - self.nontarget_mean)
        return cosine

    def format_cache_key(self) -> str:
        """Return the text that identifies this calibration in stored completion records. It must not change."""
        return f"threshold {self.threshold:.3f}, strangers {self.nontarget_mean:.3f}, from {self.source}"

    def __str__(self) -> str:
        return f"threshold {self.threshold:.3f}, non-target mean {self.nontarget_mean:.3f}, from {self.source}"


class EncoderConfig(Settings):
    """A catalog entry, or the sidecar YAML file of a user-supplied ONNX encoder.

    Attributes:
        source: Download location. None for bundled and user-supplied weights.
        architecture: "converter" is the speaker encoder of a bundled or published voice conversion model.
        output: Name of the graph output that holds the embedding.
        trims_silence: Whether to normalize the level and remove pauses before inference, as Resemblyzer does.
        window_s: Duration of the windows that the optimizer embeds.
        calibration: None if the encoder is to be calibrated on first use.
        trim_db: If set, both ends are trimmed while they are this far below the loudest frame, as Chatterbox does.
    """

    description: str = ""
    license: Annotated[str, Field(alias="licence")] = ""
    used_by: str = ""
    source: ModelSource | None = None
    architecture: Literal["ge2e", "chatterbox", "onnx", "converter"] = "onnx"
    front_end: FrontEndConfig | None = None
    output: str | None = None
    trims_silence: bool = False
    window_s: float = Field(default=2.5, ge=0.5, le=10)
    calibration: Calibration | None = None
    trim_db: float | None = Field(default=None, gt=0)

    @property
    def unset_later_fields(self) -> set[str]:
        """The unset fields that release 0.1.0 lacked. Cache keys, file names and exports omit them."""
        return {"trim_db"} if self.trim_db is None else set()

    def format_cache_key(self) -> str:
        """Return the text that identifies this config in disk caches and completion records. It must not change."""
        return " ".join(_format_stored_fields(self, self.unset_later_fields))


_STORED_CLASS_NAMES: dict[type, str] = {ModelSource: "Source", FrontEndConfig: "FrontEnd", Calibration: "Calibration"}


def _format_stored_fields(settings: Settings, excluded_names: Collection[str] = ()) -> list[str]:
    """Return `key=value` for each field, using the released keys and `_STORED_CLASS_NAMES`."""
    entries = []
    for name, field in type(settings).model_fields.items():
        if name in excluded_names:
            continue
        value = getattr(settings, name)
        if isinstance(value, Settings):
            text = f"{_STORED_CLASS_NAMES[type(value)]}({', '.join(_format_stored_fields(value))})"
        else:
            text = repr(value)
        entries.append(f"{field.alias or name}={text}")
    return entries


@cache
def load_catalog() -> dict[str, EncoderConfig]:
    """Return the built-in encoders by name."""
    path = Path(__file__).with_name("catalog.yaml")
    return {name: validate_settings(EncoderConfig, entry, path) for name, entry in read_yaml_mapping(path).items()}
