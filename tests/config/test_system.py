import pytest

from streamguard.config.system import McAdamsSystem, ResynthesisSystem, load_system
from streamguard.errors import PresetError


@pytest.mark.parametrize(("name", "expected_class"), [("cascade", ResynthesisSystem), ("mcadams", McAdamsSystem)])
def test_printed_system_loads_as_the_same_system(run_cli, tmp_path, name, expected_class):
    path = tmp_path / f"{name}.yaml"
    path.write_text(run_cli("presets", name)[1], encoding="utf-8")
    system = load_system(path)
    assert type(system) is expected_class
    assert system == load_system(name)
    assert load_system(system, speaker="random") == system.model_copy(update={"speaker": "random"})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("weights: prior.safetensors", "either a bottleneck and its weights, or mcadams, got weights"),
        ("macadams: [0.5, 0.9]", "macadams: unknown key"),
        ("mcadams: [0.9, 0.5]", "within 0.3 to 0.95, got 0.9 to 0.5"),
    ],
)
def test_invalid_system_error_names_the_cause(tmp_path, text, expected_message):
    path = tmp_path / "custom.yaml"
    path.write_text(f"description: test\n{text}")
    with pytest.raises(PresetError, match=expected_message):
        load_system(path)
