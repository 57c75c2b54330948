"""Install the wheel in a new virtual environment, read-only, and run the CLI and the page. See `make test-wheel`.

With the argument `git`, install the last commit from the repository URL instead of a wheel.
"""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
# Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
STRACE_PREFIX = (
    ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=connect", "-Ao", "strace.log"] if shutil.which("strace") else []
)
UV_COMMAND = [sys.executable, "-m", "uv", "--quiet"]  # Its cache already holds the dependencies.
SAMPLE_RATE = 22_050
WRITE_INPUTS_SCRIPT = f"""
import sys, numpy, soundfile
speech, sample_rate = soundfile.read(sys.argv[1], dtype="int16")
assert sample_rate == {SAMPLE_RATE}
soundfile.write("talk.wav", speech[: 3 * sample_rate], sample_rate)
soundfile.write("me.wav", numpy.tile(speech, 4), sample_rate)
speech.tofile("speech.raw")
"""


def install_package(directory, requirement):
    options = ["--python", directory / "venv/bin/python", "-c", REPOSITORY_ROOT / "constraints.txt"]
    subprocess.run([*UV_COMMAND, "pip", "install", *options, requirement], check=True)


def install_read_only(directory, from_git):
    """Install the package without extras, and return its URL."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    if from_git:
        url = f"git+{REPOSITORY_ROOT.as_uri()}"
    else:  # Build from a copy, to exclude artifacts of earlier builds.
        shutil.copytree(
            REPOSITORY_ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "out", "build", "*.egg-info")
        )
        subprocess.run([*UV_COMMAND, "build", "--wheel", "--out-dir", directory, directory / "source"], check=True)
        (url,) = map(Path.as_uri, directory.glob("streamguard-*.whl"))
    install_package(directory, f"streamguard @ {url}")
    for package in directory.glob("venv/lib/*/site-packages/streamguard*"):
        for path in [package, *package.rglob("*")]:
            path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    return url


def build_environment(directory, cache="cache"):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "NUMBA", "ORT_"))}
    return inherited | {"XDG_CACHE_HOME": str(directory / cache), "STREAMGUARD_MODELS": str(directory / "models")}


def check_commands(directory):
    def run_cli(*arguments, cache="cache", strace_prefix=STRACE_PREFIX, **options):
        environment = build_environment(directory, cache)
        command = [*UNPRIVILEGED_PREFIX, *strace_prefix, directory / "venv/bin/streamguard", *arguments]
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, **options)
        print(f"streamguard {' '.join(arguments)}: exit {result.returncode}")
        allowed_exit_codes = (0, 3) if arguments[0] in ("enroll", "pipe") else (0,)
        assert result.returncode in allowed_exit_codes, result.stderr.decode()
        assert b"could not be scored" not in result.stderr
        return result.stdout

    sample_path = REPOSITORY_ROOT / "examples/sample.flac"
    subprocess.run([directory / "venv/bin/python", "-c", WRITE_INPUTS_SCRIPT, sample_path], cwd=directory, check=True)
    speech = (directory / "speech.raw").read_bytes()
    (directory / "two-steps.yaml").write_text("extends: live\nenrolment: {steps: 2, min_pesq: 4.5}")
    run_cli("models", "fetch", "ge2e", strace_prefix=[])
    assert list(directory.glob("cache/numba/*/*.nbi")) and not list(directory.glob("venv/**/*.nbi"))
    assert b"Not recognised by ge2e" in run_cli("protect", "talk.wav", "--encoder", "ge2e")
    run_cli("enroll", "me.wav", "--encoder", "ge2e", "--preset", "two-steps.yaml", "-o", "me.sgp")
    (directory / "read-only").mkdir(0o555)
    # Without a writable cache each run compiles its kernels, and those of `disguise` compile fastest.
    for cache, options in (("cache", ("--profile", "me.sgp")), ("read-only", ("--preset", "disguise"))):
        output = run_cli("pipe", "--rate", str(SAMPLE_RATE), *options, cache=cache, input=speech)
        assert len(output) == len(speech) and any(output) and output != speech


def check_page(directory, package_url):
    """Add the app extra, and protect a file on the page. It needs the models and files of `check_commands`."""
    sys.path.append(str(REPOSITORY_ROOT))
    from tests.support.app_process import AppProcess
    from tests.support.browser import open_browser_page, visit_app

    install_package(directory, f"streamguard[app] @ {package_url}")
    command = [*UNPRIVILEGED_PREFIX, *STRACE_PREFIX, directory / "venv/bin/streamguard"]
    arguments = ["--no-browser", "--profile", REPOSITORY_ROOT / "tests/stored/format-1.sgp"]
    with (
        AppProcess(directory, *arguments, command=command, base_env=build_environment(directory)) as app,
        open_browser_page() as blank_page,
        visit_app(blank_page, app) as page,
    ):
        page.locator("#protect-preset").select_option("live")
        page.locator("#protect-drop input").set_input_files(directory / "talk.wav")
        outcome = page.locator("#protect-jobs .notice").inner_text()
        print(f"streamguard app: {outcome}")
        assert outcome.startswith("Protected against"), app.stderr
        app.send_request("POST", "api/quit")
        assert app.process.wait(120) == 0, app.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        installed_url = install_read_only(root, sys.argv[1:] == ["git"])
        check_commands(root)
        if shutil.which("chromium"):
            check_page(root, installed_url)
        else:
            print("streamguard app: skipped, because chromium is not installed")
        if STRACE_PREFIX:
            assert "AF_INET" not in (root / "strace.log").read_text(), "a command opened a network connection"
