"""The argument types that the public processors accept and reject."""

import numpy as np
import pytest

from streamguard import Chain, Disguise, Guard, StreamGuardError
from streamguard.engine.processor import render
from streamguard.errors import AudioError, ProfileError
from tests.support.signals import make_noise


@pytest.fixture
def guard(profile_path):
    guard = Guard(profile_path)
    guard.prepare(16_000, 320)
    return guard


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda guard: Guard(7), "profile must be a path or the bytes"),
        (lambda guard: Guard(guard.profile, preset=None), "preset must be a name or a path"),
        (lambda guard: Guard(guard.profile).reset(), r"call prepare\(\) before reset"),
        (lambda guard: Disguise(preset=7), "preset must be a name or a path"),
        (lambda guard: Disguise(seed="7"), "seed must be a non-negative integer"),
        (lambda guard: Chain([guard]), "a stage must be a Processor instance or a function, got list"),
        (lambda guard: Chain(Disguise), "a stage must be a Processor instance"),
        (lambda guard: guard.prepare("16000", 320), "sample_rate must be a number, got str"),
        (lambda guard: guard.prepare(16_000, 320.5), "max_frames must be an integer"),
        (lambda guard: guard.prepare(16_000, 320, None), "channels must be a number"),
        (lambda guard: guard.process(bytes(640)), "got bytes. For PCM bytes, use numpy.frombuffer"),
        (lambda guard: guard.process([0.0]), "block must be a numpy array, got list"),
        (lambda guard: setattr(guard, "strength", "high"), "strength must be a number"),
        (lambda guard: setattr(guard, "strength", np.nan), "strength must be a number"),
    ],
)
def test_wrong_type_raises_and_leaves_guard_usable(guard, call, expected_message):
    with pytest.raises(StreamGuardError, match=expected_message):
        call(guard)
    assert guard.process(make_noise(320)).any()


def test_prepare_accepts_integer_valued_numbers(guard):
    guard.prepare(48_000.0, np.int32(960), np.int64(2))
    assert guard.process(make_noise(960, 2)).shape == (960, 2)


@pytest.mark.parametrize(("requested", "expected"), [(0, 1), (np.float32(1.25), 1.25), (9, 1.4), (np.inf, 1.4)])
def test_strength_reads_back_clamped_value(guard, requested, expected):
    guard.strength = requested
    assert guard.strength == expected


@pytest.mark.parametrize("bytes_type", [bytes, bytearray, memoryview])
def test_guard_loads_profile_from_bytes(guard, profile_path, bytes_type):
    content = profile_path.read_bytes()
    assert Guard(bytes_type(content)).profile == guard.profile
    with pytest.raises(ProfileError, match="profile argument is damaged"):
        Guard(bytes_type(content[:-100]))


def test_chain_calls_functions_in_order_with_stream_blocks_only(guard):
    audio, received_blocks = make_noise(4000), []

    def record_block(block):
        received_blocks.append(block.copy())
        return block

    output = render(Chain(lambda block: np.float64(block) / 2, record_block, guard, np.negative), audio, 16_000)
    np.testing.assert_array_equal(received_blocks[0], audio / 2)
    np.testing.assert_array_equal(output, -render(guard, audio / 2, 16_000))


@pytest.mark.parametrize("function", [lambda block: None, lambda block: block[1:], np.int16])
def test_chain_rejects_invalid_function_result(guard, function):
    with pytest.raises(AudioError, match=r"stage 0 of the chain must return floats of shape \(100, 1\)"):
        render(Chain(lambda block: function(block), guard), make_noise(100), 16_000)


def test_chain_treats_invalid_samples_from_function_as_silence(guard):
    assert not render(Chain(lambda block: block * np.nan, guard), make_noise(1000), 16_000).any()
