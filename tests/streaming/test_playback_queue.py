"""`PlaybackQueue`, against a simulated sound server."""

import numpy as np
import pytest

from streamguard.streaming.playback_queue import MAX_TARGET_S, PlaybackQueue

SAMPLE_RATE, BLOCK_SIZE = 12_000, 64  # the block duration of a real server, with a quarter of the samples
BLOCK_S = BLOCK_SIZE / SAMPLE_RATE


class SimulatedServer:
    """In each cycle it plays one block, and captures one that is longer by the fraction `drift`."""

    def __init__(self, *, drift=0.0, min_target_s=0):
        self.queue = PlaybackQueue(SAMPLE_RATE, BLOCK_SIZE, min_target_s)
        self.written_blocks, self.dropout_count, self.queued_count = [], 0, 0
        self._drift, self._capture_position = drift, 0.0
        self._transfer_cycles(1, is_playing=False)

    @property
    def delay_s(self):
        return self.queued_count / SAMPLE_RATE

    def run_cycles(self, duration_s, cycle_counts=(1,)):
        """Let the client run after each of `cycle_counts` cycles, repeatedly, for about `duration_s`."""
        for _ in range(max(round(duration_s / BLOCK_S / sum(cycle_counts)), 1)):
            for cycle_count in cycle_counts:
                self._transfer_cycles(cycle_count)

    def simulate_stall(self, duration_s):
        """As on PipeWire, the 12 blocks that fit the socket's buffer arrive before the rest of the backlog."""
        cycle_count = round(duration_s / BLOCK_S)
        self._transfer_cycles(min(cycle_count, 12))
        if cycle_count > 12:
            self._transfer_cycles(cycle_count - 12, is_playing=False)

    def _transfer_cycles(self, cycle_count, *, is_playing=True):
        played_count = cycle_count * BLOCK_SIZE * is_playing
        has_underrun, self.queued_count = played_count > self.queued_count, max(self.queued_count - played_count, 0)
        start = int(self._capture_position)
        self._capture_position += cycle_count * BLOCK_SIZE * (1 + self._drift)
        tone = np.float32(np.sin(2 * np.pi * 1000 * np.arange(start, int(self._capture_position)) / SAMPLE_RATE))
        samples, is_continuous = self.queue.schedule_block(tone, self.queued_count, has_underrun=has_underrun)
        self.written_blocks.append(samples)
        self.queued_count += len(samples)
        self.dropout_count += not is_continuous


@pytest.mark.parametrize("drift", [0, 5e-4, -5e-4])
def test_idle_queue_holds_two_blocks_and_does_not_distort(drift):
    server = SimulatedServer(drift=drift)
    server.run_cycles(30)  # Without correction, the drift would change the delay by 15 ms.
    assert (server.delay_s, server.dropout_count) == (pytest.approx(2 * BLOCK_S + 0.001, abs=0.001), 0)
    output = np.concatenate(server.written_blocks)[-SAMPLE_RATE // 2 :]
    power = np.abs(np.fft.rfft(output * np.kaiser(len(output), 14))) ** 2
    assert np.delete(power, slice(480, 520)).sum() < 1e-6 * power.sum()


def test_frequent_lateness_grows_queue_before_underrun_and_delay_returns_without_dropout():
    server = SimulatedServer()
    server.run_cycles(1, [2, *[1] * 200])
    assert server.delay_s < 3 * BLOCK_S  # One late block is not load.
    server.run_cycles(6, [2, *[1] * 20])
    server.simulate_stall(0.04)
    server.run_cycles(40)
    assert (server.delay_s < 3 * BLOCK_S, server.dropout_count) == (True, 0)


@pytest.mark.parametrize(("stall_s", "recovery_s"), [(0.05, 45), (0.4, 6), (5, 6)])
def test_delay_returns_after_repeated_stalls(stall_s, recovery_s):
    server = SimulatedServer()
    for _ in range(5):
        server.run_cycles(1)
        server.simulate_stall(stall_s)
    server.run_cycles(0.5)
    dropout_count = server.dropout_count
    server.run_cycles(recovery_s)
    assert (server.delay_s < 3 * BLOCK_S, server.dropout_count) == (True, dropout_count)
    assert dropout_count == 1 or stall_s > MAX_TARGET_S  # After the first short stall, the queue covers the others.


def test_larger_server_blocks_are_not_taken_for_load():
    server = SimulatedServer()
    server.run_cycles(10, [4])
    initial_dropout_count = server.dropout_count
    server.run_cycles(45, [4])
    assert (server.delay_s < 9 * BLOCK_S, server.dropout_count) == (True, initial_dropout_count)


def test_maximum_lower_bound_makes_delay_constant():
    server = SimulatedServer(min_target_s=MAX_TARGET_S)
    server.run_cycles(2, [1, 8, 1, 1])
    server.simulate_stall(0.4)
    server.run_cycles(3)
    assert server.delay_s == pytest.approx(MAX_TARGET_S, abs=0.002)


def test_stopped_output_receives_nothing_more():
    queue = PlaybackQueue(SAMPLE_RATE, BLOCK_SIZE)
    queued_count = 0
    for _ in range(200):
        samples, _ = queue.schedule_block(np.ones(BLOCK_SIZE, np.float32), queued_count, has_underrun=False)
        queued_count += len(samples)
    assert (len(samples), queued_count / SAMPLE_RATE <= 2 * MAX_TARGET_S) == (0, True)
