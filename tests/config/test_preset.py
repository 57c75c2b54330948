import json

import pytest

from streamguard.config.preset import (
    BroadcastPreset,
    DisguisePreset,
    GuardPreset,
    OptimizerPreset,
    VoiceGuardPreset,
    list_builtin_presets,
    load_preset,
)
from streamguard.errors import PresetError

SHARED_KEYS = "description: test\nencoders: [ge2e]\nshaping: {hop_ms: 8, margin_db: 0}\n"


def write_preset(directory, text, name="custom.yaml", encoding="utf-8"):
    path = directory / name
    path.write_bytes(text.encode(encoding))
    return path


def test_builtin_presets_are_listed_and_print_as_loadable_yaml(run_cli, tmp_path):
    listing = run_cli("presets")[1]
    assert {"transparent", "balanced", "strong"} <= list_builtin_presets().keys()
    for name in list_builtin_presets():
        assert name in listing
        printed_yaml = run_cli("presets", name)[1]
        assert load_preset(write_preset(tmp_path, printed_yaml, f"{name}.yaml")) == load_preset(name)


@pytest.mark.parametrize(
    ("name", "expected_class"),
    [
        ("balanced", OptimizerPreset),
        ("broadcast", BroadcastPreset),
        ("live", GuardPreset),
        ("voiceguard", VoiceGuardPreset),
        ("disguise", DisguisePreset),
    ],
)
def test_section_selects_preset_class(name, expected_class):
    assert type(load_preset(name)) is expected_class


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_extends_merges_files_with_any_encoding_and_crlf(tmp_path, encoding):
    write_preset(tmp_path, "extends: strong\nencoders: [ge2e, custom.onnx]", "parent.yaml")
    text = "extends: parent.yaml\r\nshaping:\r\noptimiser:\r\n  costs:\r\n    envelope: 2\r\n"
    preset, strong = load_preset(write_preset(tmp_path, text, encoding=encoding)), load_preset("strong")
    assert (preset.name, preset.encoders) == ("custom", ("ge2e", str(tmp_path / "custom.onnx")))
    assert preset.shaping == strong.shaping
    assert preset.optimizer.loss_weights == strong.optimizer.loss_weights.model_copy(update={"envelope": 2})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("extends: balanced\nshaping: {bnads: 3}", "shaping.bnads: unknown key"),
        ("extends: balanced\nshaping: {max_gain_db: 99}", "shaping.max_gain_db: .* 20"),
        ("extends: balanced\noptimiser: {steps: many}", "optimiser.steps"),
        ("extends: balanced\noptimiser: {costs: {crowding: -1}}", "optimiser.costs.crowding: .* 0"),
        ("extends: balanced\noptimiser: {step_size_scale: 1}", "optimiser.step_size_scale: unknown key"),
        ("extends: balanced\nencoders: []", "encoders"),
        ("extends: balanced\nextends: strong", "'extends' appears twice"),
        ("extends: custom.yaml", "extends itself"),
        ("extends: blanced", "no preset 'blanced'"),
        (SHARED_KEYS, "exactly one of the sections .* got none"),
        (SHARED_KEYS + "optimizer: {steps: 1}", "optimizer: unknown key"),
        ("extends: live\noptimiser: {steps: 1}", "exactly one of the sections .* got optimiser and enrolment"),
        ("extends: live\nshaping: {hop_ms: 16}", "a guard needs shaping.bands 40 .* got 40 and 16"),
        ("extends: live\nstreaming: {chunk_s: 2, work_s: 1}", "needs an optimiser section"),
        ("extends: broadcast\nstreaming: {work_s: 3}", "got work_s 3 and chunk_s 2"),
        ("shaping: [", "not valid YAML"),
        ("", "key: value"),
    ],
)
def test_invalid_preset_error_names_the_cause(tmp_path, text, expected_message):
    with pytest.raises(PresetError, match=expected_message):
        load_preset(write_preset(tmp_path, text))


def test_model_copy_rejects_a_key_that_is_not_a_field_name():
    with pytest.raises(TypeError, match="OptimizerConfig has no field retries"):
        load_preset("balanced").optimizer.model_copy(update={"retries": 0})


def test_serialized_settings_keep_the_format_of_stored_completion_records():
    values = json.loads(load_preset("disguise").serialize_settings())
    assert list(values) == ["shaping", "optimiser", "enrolment", "noise", "disguise", "streaming"]
    assert values["optimiser"] is None
    assert list(values["disguise"]) == ["pitch", "formants", "colour_db"]
