import pytest

from streamguard.config.preset import load_preset
from streamguard.errors import TooSlowError
from streamguard.streaming.broadcast_schedule import choose_schedule


def choose_for_speed(step_cost, encoder_count=1):
    """`step_cost` is the time of one step for each second of a chunk and its context."""

    def estimate_time_s(schedule):
        return (schedule.chunk_s + 0.65) * (schedule.step_count + 2) * step_cost

    return choose_schedule(load_preset("broadcast"), encoder_count, estimate_time_s)


@pytest.mark.parametrize(
    ("step_cost", "chunk_s", "step_count"),
    [(0.001, 2, load_preset("broadcast").optimizer.steps), (0.05, 2, 8), (0.075, 4, 6)],
)
def test_slower_computer_gets_fewer_steps_and_then_longer_chunks(step_cost, chunk_s, step_count):
    schedule = choose_for_speed(step_cost)
    assert (schedule.chunk_s, schedule.step_count) == (chunk_s, step_count)
    assert 0 < schedule.load <= 0.85


@pytest.mark.parametrize("encoder_count", [1, 2])
def test_refusal_advises_fewer_encoders_only_if_there_are_several(encoder_count):
    with pytest.raises(TooSlowError, match="cannot keep up") as raised:
        choose_for_speed(1, encoder_count)
    assert ("--encoder ge2e" in str(raised.value)) == (encoder_count > 1)
