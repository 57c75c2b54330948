import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import streamguard
from streamguard.errors import AudioError, UsageError
from streamguard.streaming import monitor_worker
from tests.support.polling import wait_until

SAMPLE_RATE, LATENCY = 16_000, 255
EXCERPT_LENGTH = 3 * SAMPLE_RATE
pytestmark = pytest.mark.usefixtures("ge2e_encoder")


@pytest.fixture(scope="module")
def stream(profile_path, speech):
    """The int16 input and output of a guard, (2, samples). The output is `LATENCY` late."""
    guard, samples = streamguard.Guard(profile_path), (speech[: 3 * EXCERPT_LENGTH] * 32_767).astype(np.int16)
    guard.prepare(SAMPLE_RATE, len(samples))
    assert guard.latency_samples == LATENCY
    return np.stack([samples, guard.process(samples)])


@pytest.fixture
def create_monitor(profile_path):
    return lambda **options: streamguard.Monitor(
        profile_path, **{"sample_rate": SAMPLE_RATE, "latency_samples": LATENCY} | options
    )


def send_blocks(monitor, pair):
    """Send 20 ms blocks from one buffer, which is then overwritten as a host's would be."""
    buffer = np.zeros((2, 320), pair.dtype)
    for start in range(0, pair.shape[1], 320):
        block = buffer[:, : pair.shape[1] - start]
        block[:] = pair[:, start : start + 320]
        monitor.add_input(block[0])
        monitor.add_output(block[1])
    buffer[:] = 0


def send_first_excerpt(monitor, stream):
    send_blocks(monitor, stream[:, : EXCERPT_LENGTH + LATENCY])
    wait_until(lambda: monitor.get_report().scored_until_s == 3, 180)
    assert monitor.get_report().status == "protected"


@contextmanager
def stall_worker(monitor):
    event = threading.Event()
    monitor._stream._worker.submit_task(event.wait)
    try:
        yield
    finally:
        event.set()


def test_running_verdict_becomes_final(create_monitor, stream):
    with create_monitor() as monitor:
        assert monitor.get_report().status == "inconclusive"
        send_first_excerpt(monitor, stream)
        running_report = monitor.get_report()
        send_blocks(monitor, stream[:, EXCERPT_LENGTH + LATENCY : 4 * SAMPLE_RATE])
        report = monitor.finish()
    assert not running_report.fully_protected and running_report.scored_until_s == 3
    assert report.fully_protected and report.scored_until_s == report.duration_s > 3.9
    assert monitor.finish() == report
    with pytest.raises(UsageError, match="finished"):
        monitor.add_input(stream[0])
    assert monitor.get_report() == report


def test_concurrent_streams_keep_their_own_verdicts(create_monitor, stream):
    def monitor_stream(pair):
        monitor = create_monitor()
        send_blocks(monitor, pair)
        return monitor.finish()

    protected = stream[:, :EXCERPT_LENGTH]
    unprotected = np.stack([protected[0], np.roll(protected[0], LATENCY)])
    one_word = np.pad(stream[:, SAMPLE_RATE : 3 * SAMPLE_RATE // 2], ((0, 0), (SAMPLE_RATE, SAMPLE_RATE)))
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(monitor_stream, [protected, unprotected, one_word, protected * 0]))
    assert [report.status for report in reports] == ["protected", "recognized", "inconclusive", "no_voice"]
    assert [report.fully_protected for report in reports] == [True, False, False, False]


def test_last_speech_is_scored_although_too_short_for_a_reading(create_monitor, stream):
    monitor = create_monitor()
    send_first_excerpt(monitor, stream)
    tail = stream[0, EXCERPT_LENGTH : EXCERPT_LENGTH + 11_000]
    send_blocks(monitor, np.stack([tail[LATENCY:], tail[:-LATENCY]]))
    monitor._stream._report.verdicts.clear()  # Only a reading of the tail can restore them.
    assert monitor.finish().verdicts


def test_late_then_dropped_audio_is_inconclusive(create_monitor, stream):
    monitor = create_monitor(max_backlog_s=9)
    send_first_excerpt(monitor, stream)
    with stall_worker(monitor):
        send_blocks(monitor, stream)
        assert not monitor.wait_for_capacity(0)
        assert "INCONCLUSIVE: the monitor is 9 s behind." in monitor.get_report().format_lines()
        send_blocks(monitor, stream[:, :EXCERPT_LENGTH])
    report = monitor.finish()
    assert (report.status, report.unscored_at, report.verdicts) == ("inconclusive", [(3, 6)], {"ge2e": "protected"})


def test_killed_worker_is_inconclusive_and_replaced(create_monitor, stream):
    monitor = create_monitor()
    send_first_excerpt(monitor, stream)
    monitor._stream._worker.kill_process()
    send_blocks(monitor, np.stack([stream[0], stream[0]])[:, : 2 * EXCERPT_LENGTH])
    report = monitor.finish()
    assert report.status == "recognized" and "the monitor has stopped" in report.unverified_cause


def test_timeout_and_close_are_inconclusive(create_monitor, stream):
    finished, closed = create_monitor(), create_monitor()
    for monitor in (finished, closed):
        send_first_excerpt(monitor, stream)
    with stall_worker(finished):
        send_blocks(finished, stream[:, :EXCERPT_LENGTH])
        assert finished.finish(timeout_s=0).unscored_at == [(3, 6)]
    closed.close()
    assert finished.get_report().status == closed.get_report().status == "inconclusive"


@pytest.mark.parametrize("fault", ["rejected block", "missing output", "invalid output"])
def test_audio_that_cannot_be_scored_is_inconclusive(create_monitor, stream, fault):
    monitor = create_monitor()
    send_first_excerpt(monitor, stream)
    if fault == "rejected block":
        for block in (bytes(640), [0.0], np.zeros((320, 2)), np.zeros(320, np.uint8), np.zeros(())):
            with pytest.raises(AudioError, match="block must be"):
                monitor.add_output(block)
    else:
        monitor.add_input(stream[0, :SAMPLE_RATE])
        if fault == "invalid output":
            monitor.add_output(np.full(SAMPLE_RATE, np.nan))
    assert monitor.finish().status == "inconclusive"


def test_unreferenced_monitor_releases_its_worker(create_monitor):
    monitor = create_monitor()
    monitored_stream = monitor._stream
    del monitor
    gc.collect()
    wait_until(lambda: monitored_stream.get_report().is_final)


def test_pool_adds_workers_only_for_spare_cores(monkeypatch):
    monkeypatch.setattr(monitor_worker, "get_cpu_count", lambda: 3)
    pool = monitor_worker._WorkerPool()
    assert len({pool.acquire_worker() for _ in range(8)}) == 1
    assert [worker.stream_count for worker in {pool.acquire_worker() for _ in range(32)}] == [20, 20]
