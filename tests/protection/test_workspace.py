import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from streamguard.errors import UsageError
from streamguard.protection.workspace import STATE_DIRECTORY_NAME, CompletionRecord, Workspace


def test_only_one_of_two_simultaneous_commits_replaces_output(tmp_path, monkeypatch):
    output_path, replace_file, barrier = tmp_path / "a.wav", Path.replace, threading.Barrier(2, timeout=0.2)
    output_path.write_text("existing")
    workspaces = {name: Workspace(output_path) for name in ("first", "second")}

    def wait_and_replace(path, target):
        if target == output_path:
            with suppress(threading.BrokenBarrierError):  # It times out unless both runs have passed the check.
                barrier.wait()
        return replace_file(path, target)

    def write_name(name):
        with suppress(UsageError):
            with workspaces[name].write_output() as path:
                path.write_text(name)
                workspaces[name].set_completion_record(CompletionRecord(name, {}))
            return name

    monkeypatch.setattr(Path, "replace", wait_and_replace)
    with ThreadPoolExecutor(2) as executor:
        (winner,) = filter(None, executor.map(write_name, workspaces))
    assert output_path.read_text() == Workspace(output_path).load_completion_record().cache_key == winner
    assert {path.name for path in tmp_path.iterdir()} == {"a.wav", STATE_DIRECTORY_NAME}
