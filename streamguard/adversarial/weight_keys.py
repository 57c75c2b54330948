"""The keys of the released weight files, and their translation to and from attribute names."""

from collections.abc import Mapping
from typing import Literal, TypeVar

WeightFormat = Literal["guard", "surrogate", "prior_encoder", "f0_controller"]
_Value = TypeVar("_Value")

# Attribute name -> the component of a dotted key that files store for it. Other components are stored unchanged.
_STORED_NAMES: dict[WeightFormat, dict[str, str]] = {
    "guard": {"input_layer": "listen", "lstm": "remember", "hidden_layer": "decide", "output_layer": "speak"},
    "surrogate": {
        "resnet": "planes",
        "input_conv": "entry",
        "aggregation_conv": "widen",
        "residual": "body",
        "shortcut": "skip",
        "squeeze_excitation": "gate",
    },
    "prior_encoder": {"input_layer": "enter", "pointwise_layers": "mixes", "output_layer": "leave"},
    "f0_controller": {
        "predictor_weights": "reader",
        "correction_weights": "writer",
        "log_f0_std": "spread",
        "prior_stds": "deviations",
    },
}


def convert_to_stored_keys(weight_format: WeightFormat, state: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return `state`, which is keyed by attribute names, with the keys that a file of `weight_format` stores."""
    return _rename_keys(state, _STORED_NAMES[weight_format])


def convert_from_stored_keys(weight_format: WeightFormat, stored: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return `stored`, the contents of a file of `weight_format`, keyed by attribute names."""
    attribute_names = {stored_name: name for name, stored_name in _STORED_NAMES[weight_format].items()}
    return _rename_keys(stored, attribute_names)


def _rename_keys(state: Mapping[str, _Value], new_names: Mapping[str, str]) -> dict[str, _Value]:
    return {".".join(new_names.get(name, name) for name in key.split(".")): value for key, value in state.items()}
