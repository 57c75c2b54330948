import re
import shutil

from streamguard.config import preset, system
from tests.support.paths import REPOSITORY_ROOT, SAMPLE_PATH

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGES = [*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")]


def get_yaml_keys(*models):
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_python_examples_run(profile_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE_PATH, "talk.flac")
    shutil.copy(profile_path, "me.sgp")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / "reference/python.md").read_text(), re.S):
        exec(example, names)
    assert names["protected"].shape == names["audio"].shape
    assert (names["threshold_db"].shape[1], names["output"].shape) == (257, (4800, 1))
    assert "True Not recognised by ge2e" in capsys.readouterr().out


def test_every_preset_key_is_documented():
    page = (DOCS_DIRECTORY / "reference/presets.md").read_text()
    keys = get_yaml_keys(
        preset.ShapingConfig,
        preset.OptimizerConfig,
        preset.EnrollmentConfig,
        preset.LossWeights,
        preset.BroadcastConfig,
        preset.VoiceGuardConfig,
        preset.DisguiseConfig,
    )
    assert [key for key in keys if f".{key}" not in page] == []


def test_every_system_key_is_documented():
    page = (DOCS_DIRECTORY / "reference/presets.md").read_text().partition("## Profile")[0]
    keys = get_yaml_keys(system.ResynthesisSystem, system.McAdamsSystem, system.BottleneckConfig)
    assert {key for key in keys if f"{key}`" not in page} == {"name"}


def test_links_and_anchors_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r'(?:\]\(|src=")([^)#:"]*)(?:#([^)]+))?[)"]', page.read_text()):
            path = page.parent / target if target else page
            assert path.exists() and (not anchor or anchor in get_anchors(path)), f"{page.name}: {target}#{anchor}"


def test_cited_benchmarks_exist():
    for name in {name for page in PAGES for name in re.findall(r"\bbench\.[\w.]*\w", page.read_text())}:
        path = REPOSITORY_ROOT / name.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), name
