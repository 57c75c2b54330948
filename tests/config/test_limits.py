"""Malformed and oversized YAML files and profiles are rejected with one line that names the cause."""

import json
import shutil
import struct
import tracemalloc
import zipfile

import pytest

from streamguard.config.preset import load_preset
from streamguard.config.profile import load_profile
from streamguard.errors import ProfileError
from tests.support.released import RELEASE_DIRECTORY


def make_alias_chain(template, length):
    """Return YAML in which each value is `template`, with every * an alias of the previous value."""
    entries = (f"a{index + 1}: &a{index + 1} {template.replace('*', f'*a{index}')}" for index in range(length))
    return "\n".join(["a0: &a0 {x: y}", *entries, f"encoders: *a{length}"])


INVALID_DOCUMENTS = {
    "nested aliases": (make_alias_chain("[*, *, *, *, *]", 7), "aliases are expanded"),
    "nested merge keys": (make_alias_chain("{<<: [*, *, *, *, *]}", 6), "aliases are expanded"),
    "aliases of long string": (f"a: &a {'x' * 1000}\nb: [{'*a,' * 100}]", "aliases are expanded"),
    "deep aliases": (make_alias_chain("[*]", 30), "exceeds 16 levels"),
    "recursive alias": ("shaping: &a {bands: *a}", "exceeds 16 levels"),
    "deep brackets": ("encoders: " + "[" * 3000, "exceeds 16 levels"),
    "deep blocks": ("- " * 3000, "exceeds 16 levels"),
    "large file": ("#" * 70_000, "exceeds 64 KiB"),
    "decimal integer": ("description: " + "9" * 5000, "line 1: an integer exceeds 32 digits"),
    "hexadecimal integer": (f"encoders: [0x{'f' * 5000}]", "line 1: an integer exceeds 32 digits"),
    "sexagesimal float": (f"description: {'1:' * 500}1.0", "line 1: invalid float"),
    "date": ("\ndescription: 2024-13-45", "line 2: invalid timestamp (month must be in 1..12)"),
    "tagged scalar": ("description: !!bool maybe", "line 1: invalid bool"),
    "tagged mapping": ("description: !!map text", "expected a mapping"),
    "escape beyond Unicode": (r'description: "\UFFFFFFFF"', "not valid YAML"),
    "null character": (r'weights: "a\0"', r"invalid character '\x00'"),
    "surrogate": (r'"\ud800": 1', r"invalid character '\ud800'"),
    "many unknown keys": ("\n".join(f"key{index}: 1" for index in range(500)), " more"),
}


@pytest.mark.parametrize("case", INVALID_DOCUMENTS)
@pytest.mark.parametrize("kind", ["preset", "system", "encoder"])
def test_invalid_yaml_prints_single_line_error(run_cli, speech_wav_path, tmp_path, kind, case):
    text, expected_message = INVALID_DOCUMENTS[case]
    path = tmp_path / "encoder.yaml"
    path.write_text(text)
    arguments = {
        "preset": ("presets", path),
        "system": ("anonymize", speech_wav_path, "--system", path),
        "encoder": ("models", "calibrate", shutil.copy(RELEASE_DIRECTORY / "encoder.onnx", tmp_path), "--corpus", "."),
    }
    exit_code, stdout, stderr = run_cli(*arguments[kind])
    assert (exit_code, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_message in stderr and len(stderr) < 500


def test_aliases_within_limits_are_expanded(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: balanced\noptimiser: {<<: {steps: &count 7}, retries: *count}")
    config = load_preset(tmp_path / "own.yaml").optimizer
    assert (config.steps, config.max_extra_rounds) == (7, 7)


def test_extends_chain_is_limited(run_cli, tmp_path):
    for index in range(17):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index - 1}.yaml" if index else "extends: disguise")
    assert run_cli("presets", tmp_path / "15.yaml")[0] == 0
    assert "more than 16 presets" in run_cli("presets", tmp_path / "16.yaml")[2]


def test_home_of_unknown_user_is_an_ordinary_directory_name(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: balanced\nencoders: [~no-such-user/a.onnx]")
    assert load_preset(tmp_path / "own.yaml").encoders == (str(tmp_path / "~no-such-user/a.onnx"),)


def test_threshold_must_exceed_nontarget_mean(run_cli, tmp_path):
    (tmp_path / "encoder.yaml").write_text("calibration: {stranger: 0.5, threshold: 0.5, basis: trials}")
    encoder_path = shutil.copy(RELEASE_DIRECTORY / "encoder.onnx", tmp_path)
    exit_code, _, stderr = run_cli("models", "calibrate", encoder_path, "--corpus", tmp_path)
    assert (exit_code, "threshold must exceed stranger" in stderr) == (2, True)


@pytest.fixture
def profile_members(profile_path):
    with zipfile.ZipFile(profile_path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("embedding", "expected_message"),
    [([0] * 256, "norm 0"), ([1e308] * 256, "norm inf"), ([float("nan")] * 256, "finite"), ([], "at least 1")],
    ids=["zeros", "overflow", "nan", "empty"],
)
def test_invalid_embedding_is_rejected_on_load(profile_members, tmp_path, embedding, expected_message):
    manifest = json.loads(profile_members["profile.json"])
    manifest["encoders"][0]["embedding"] = embedding
    path = write_archive(tmp_path / "a.sgp", profile_members | {"profile.json": json.dumps(manifest)})
    with pytest.raises(ProfileError, match=rf"\A.*embedding.*{expected_message}.*\Z"):
        load_profile(path)


@pytest.mark.parametrize(
    ("name", "size", "compression", "expected_message"),
    [
        ("padding", 17 << 20, zipfile.ZIP_STORED, "the file exceeds 16 MiB"),
        ("guard.onnx", 17 << 20, zipfile.ZIP_DEFLATED, "guard.onnx exceeds 16 MiB"),
        ("profile.json", 2 << 20, zipfile.ZIP_DEFLATED, "profile.json exceeds 1 MiB"),
        ("guard.onnx", 1, zipfile.ZIP_BZIP2, "compression method 12"),
        ("profile.json", 100_000, zipfile.ZIP_STORED, "recursion depth"),
    ],
)
def test_profile_beyond_limits_is_rejected(profile_members, tmp_path, name, size, compression, expected_message):
    with pytest.raises(ProfileError, match=expected_message):
        load_profile(write_archive(tmp_path / "a.sgp", profile_members | {name: b"[" * size}, compression))


def test_member_with_false_size_is_not_decompressed_whole(tmp_path):
    path = write_archive(tmp_path / "a.sgp", {"profile.json": bytes(32 << 20)}, zipfile.ZIP_DEFLATED)
    path.write_bytes(path.read_bytes().replace(struct.pack("<IH", 32 << 20, 12), struct.pack("<IH", 100, 12)))
    tracemalloc.start()
    try:
        with pytest.raises(ProfileError, match="CRC"):
            load_profile(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 << 20
