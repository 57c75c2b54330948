"""The Processor contract. List every processor in PROCESSOR_FACTORIES or PITCH_SHIFTER_FACTORIES."""

import numpy as np
import pytest

from streamguard.audio.arrays import convert_to_float32, quantize_samples
from streamguard.config.constants import BASE_GUARD_GRAPH_PATH
from streamguard.config.preset import ShapingConfig
from streamguard.config.profile import GuardSettings, Profile
from streamguard.engine.disguise import Disguise, FormantShifter, PitchShifter
from streamguard.engine.guard import Guard
from streamguard.engine.limiter import Limiter
from streamguard.engine.processor import Chain, Processor, render
from streamguard.engine.shaper import Shaper
from streamguard.errors import AudioError, UsageError
from tests.support.guards import make_constant_guard
from tests.support.signals import make_noise


class SinusoidalGains:
    """Gains that depend on the frame index, so that a dropped or repeated frame changes the output."""

    def __init__(self, depth_db):
        self.depth_db = depth_db

    def prepare(self, stft, max_stft_frames, channel_count):
        self.band_indices = np.arange(stft.band_count)

    def reset(self):
        self.frame_index = 0

    def compute_gains_db(self, power):
        frame_indices = self.frame_index + np.arange(len(power))
        self.frame_index += len(power)
        return np.float32(self.depth_db * np.sin(frame_indices[:, None] + self.band_indices))


class Delay(Processor):
    def _prepare(self, sample_rate, max_frames, channels):
        self.latency_samples = 37

    def reset(self):
        self.buffer = np.zeros((37, self._channels), np.float32)

    def _process(self, audio):
        output, self.buffer = np.split(np.concatenate([self.buffer, audio]), [len(audio)])
        return output


def make_shaper(hop_ms, depth_db):
    return Shaper(ShapingConfig(hop_ms=hop_ms, bands=32, max_gain_db=6, margin_db=0), SinusoidalGains(depth_db))


def make_guard(preset, active, warp=None):
    graph = BASE_GUARD_GRAPH_PATH.read_bytes() if active else make_constant_guard(0)
    return Guard(Profile((), graph, settings=GuardSettings(warp=warp)), preset=preset)


# With `active` false, each factory returns a processor that only delays the audio.
PROCESSOR_FACTORIES = {
    "delay": lambda active: Delay(),
    "shaper 16 ms": lambda active: make_shaper(16, 5 * active),
    "shaper 4 ms": lambda active: make_shaper(4, 5 * active),
    "guard live": lambda active: make_guard("live", active),
    "guard live-fast": lambda active: make_guard("live-fast", active),
    "guard shifted": lambda active: make_guard("shifted", active, (1, 1, 1, 1 + 0.2 * active, 1, 1, 1)),
    "limiter": lambda active: Limiter(0.2 if active else 1),
    "look-ahead limiter": lambda active: Limiter(0.2 if active else 1, look_ahead_ms=2),
    "true peak limiter": lambda active: Limiter(1, look_ahead_ms=2, true_peak_ceiling=0.2 if active else 1),
    "chain": lambda active: Chain(make_shaper(10, 5 * active), Delay(), Limiter(0.2 if active else 1)),
    "formant shifter": lambda active: FormantShifter(
        ShapingConfig(hop_ms=8, margin_db=0), 1 + 0.2 * active, np.zeros(5)
    ),
}
# The output of these does not correlate with the input waveform. test_disguise.py measures their latency.
PITCH_SHIFTER_FACTORIES = {
    "pitch down": lambda active: PitchShifter(0.7),
    "pitch up": lambda active: PitchShifter(1.4),
    "disguise": lambda active: Disguise(seed=0),
}
ALL_FACTORIES = PROCESSOR_FACTORIES | PITCH_SHIFTER_FACTORIES


@pytest.fixture(params=ALL_FACTORIES)
def processor_factory(request):
    return ALL_FACTORIES[request.param]


@pytest.fixture(params=[8000, 16_000, 22_050, 44_100, 48_000, 96_000])
def sample_rate(request):
    return request.param


@pytest.fixture(params=[1, 2], ids=["mono", "stereo"])
def audio(request, sample_rate):
    return make_noise(sample_rate // 4, request.param)


def process_blocks(processor, audio, split_indices=()):
    blocks = np.split(audio, split_indices)
    outputs = [processor.process(block) for block in blocks]
    assert [output.shape for output in outputs] == [block.shape for block in blocks]
    return np.concatenate(outputs)


def prepare_processor(processor, audio, sample_rate):
    processor.prepare(sample_rate, len(audio), audio.shape[1])
    return processor


def test_output_is_independent_of_block_sizes(processor_factory, audio, sample_rate):
    expected = process_blocks(prepare_processor(processor_factory(active=True), audio, sample_rate), audio)

    random_indices = np.sort([0, 0, 1, 2, 3, *np.random.default_rng(0).integers(len(audio), size=30)])
    processor = prepare_processor(processor_factory(active=True), audio, sample_rate)
    np.testing.assert_allclose(process_blocks(processor, audio, random_indices), expected, atol=1e-5)

    processor = processor_factory(active=True)
    processor.prepare(sample_rate, 61, audio.shape[1])
    np.testing.assert_allclose(process_blocks(processor, audio, range(61, len(audio), 61)), expected, atol=1e-5)


@pytest.mark.parametrize("processor_factory", PROCESSOR_FACTORIES, indirect=True)
def test_measured_delay_equals_latency_samples(processor_factory, audio, sample_rate):
    processor = prepare_processor(processor_factory(active=True), audio, sample_rate)
    output_spectrum, input_spectrum = np.fft.rfft([process_blocks(processor, audio)[:, 0], audio[:, 0]])
    cross_correlation = np.fft.irfft(output_spectrum * input_spectrum.conj(), len(audio))
    assert cross_correlation.argmax() == processor.latency_samples


def test_reset_restores_initial_state(processor_factory, audio, sample_rate):
    processor = prepare_processor(processor_factory(active=True), audio, sample_rate)
    expected = process_blocks(processor, audio)
    process_blocks(processor, 5 * audio[:1001])
    processor.reset()
    np.testing.assert_array_equal(process_blocks(processor, audio), expected)


@pytest.mark.parametrize("processor_factory", PROCESSOR_FACTORIES, indirect=True)
def test_inactive_processor_reproduces_input(processor_factory, audio, sample_rate):
    np.testing.assert_allclose(render(processor_factory(active=False), audio, sample_rate), audio, atol=2e-6)


def test_silence_and_invalid_samples_produce_silence(processor_factory):
    invalid_audio = np.resize(np.float32([0, np.nan, np.inf, -1e30]), (4000, 1))
    assert not render(processor_factory(active=True), invalid_audio, 16_000).any()


def test_process_rejects_unprepared_state_and_invalid_blocks(processor_factory):
    processor = processor_factory(active=True)
    with pytest.raises(UsageError, match="prepare"):
        processor.process(make_noise(8))
    processor.prepare(16_000, 8, 1)
    for block in (make_noise(9), make_noise(8, 2), np.zeros(8, np.int32), np.zeros(9, np.int16), np.array(0.0)):
        with pytest.raises(AudioError, match="expected floats or int16 of shape"):
            processor.process(block)
    assert processor.process(make_noise(8)[:, 0]).shape == (8,)


def test_int16_output_is_the_quantized_float_output(processor_factory):
    samples = (make_noise(2000, 2) * 200_000).clip(-32768, 32767).astype(np.int16)
    processor = prepare_processor(processor_factory(active=True), samples, 16_000)
    expected = quantize_samples(processor.process(convert_to_float32(samples)), 16) >> 16
    processor.reset()
    output = processor.process(np.asfortranarray(samples))
    assert output.dtype == np.int16
    np.testing.assert_array_equal(output, expected)
