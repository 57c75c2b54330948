"""The fused kernel against independent implementations: ONNX Runtime, numpy's FFT and the separate processors."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import scipy.fft
from streamguard_kernels.fft import compute_irfft, compute_rfft
from streamguard_kernels.guard import CONFIG_DTYPE, process_block

from streamguard.adversarial import guard_network
from streamguard.audio.arrays import resample
from streamguard.config.preset import load_preset
from streamguard.config.profile import Profile, load_profile
from streamguard.engine.guard import Guard, NetworkGainSource
from streamguard.engine.guard_weights import load_guard_weights
from streamguard.engine.limiter import FULL_SCALE, Limiter
from streamguard.engine.processor import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, Chain, render
from streamguard.engine.shaper import Shaper
from streamguard.engine.stft import StftConfig, compute_stft_lengths
from streamguard.errors import ProfileError
from streamguard.runtime.onnx_sessions import open_session
from tests.support.guards import make_config_without_normalization
from tests.support.signals import make_noise


@pytest.fixture(scope="module")
def stored_graph(profile_path):
    return load_profile(profile_path).guard_graph


def export_resized_guard(monkeypatch):
    """Return the graph of an untrained guard whose layer sizes are no multiples of a vector's length."""
    for name, size in {"_MEL_BIN_COUNT": 31, "_LSTM_SIZE": 45, "STATE_SIZE": 90}.items():
        monkeypatch.setattr(guard_network, name, size)
    return guard_network.GuardNetwork(hidden_size=13).to_onnx()


@pytest.mark.parametrize("is_resized", [False, True], ids=["stored", "resized"])
def test_network_matches_onnx_runtime(stored_graph, speech, monkeypatch, is_resized):
    monkeypatch.setattr("streamguard.engine.guard.make_guard_config", make_config_without_normalization)
    graph, shaping = export_resized_guard(monkeypatch) if is_resized else stored_graph, load_preset("live").shaping
    stft = StftConfig(16_000, shaping)
    power = np.abs(stft.compute_spectra(speech[:32_000, None])) ** 2  # It ends before the state is first clipped.
    session = open_session(graph, gpu=False)
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    expected, _ = session.run(None, {"power": power.swapaxes(0, 1) / stft.full_scale_power, "state": state})

    gain_source = NetworkGainSource(graph, shaping)
    gain_source.prepare(stft, len(power), 1)
    np.testing.assert_allclose(gain_source.compute_gains_db(power) / shaping.max_gain_db, expected[0], atol=5e-5)
    assert expected.std(axis=1).min() > 1e-3


@pytest.mark.parametrize("preset", ["live", "live-fast"])
@pytest.mark.parametrize(("sample_rate", "channel_count"), [(8000, 1), (11_500, 3), (44_100, 2), (192_000, 8)])
def test_guard_matches_chain_of_shaper_and_limiter(profile_path, speech, preset, sample_rate, channel_count):
    audio = resample(speech[8000:][: 6000 * channel_count].reshape(channel_count, -1).T.copy(), 16_000, sample_rate)
    audio *= 2 / np.abs(audio).max()
    guard = Guard(profile_path, preset=preset)
    shaper = Shaper(guard.preset.shaping, NetworkGainSource(guard.profile.guard_graph, guard.preset.shaping))
    guard.strength = shaper.strength = 1.2
    output = render(guard, audio, sample_rate)
    np.testing.assert_allclose(output, render(Chain(shaper, Limiter()), audio, sample_rate), atol=2e-4)
    assert 0.99 < np.abs(output).max() <= FULL_SCALE


@pytest.mark.parametrize("length", [256, 270, 512, 720, 1250, 1440, 1458, 1536, 6144])
def test_fft_matches_numpy(length):
    frame, twiddles = make_noise(length)[:, 0], np.complex64(np.exp(-2j * np.pi * np.arange(length) / length))
    scratch, spectrum = np.zeros(length // 2, np.complex64), np.zeros(length // 2 + 1, np.complex64)
    output = frame.copy()
    compute_rfft(output, twiddles, scratch, spectrum)
    np.testing.assert_allclose(spectrum, np.fft.rfft(np.float64(frame)), atol=2e-5)
    compute_irfft(spectrum, twiddles, scratch, output)
    np.testing.assert_allclose(output, frame, atol=1e-6)


@pytest.mark.parametrize("hop_ms", [4, 8])
def test_every_sample_rate_fits_kernel_capacities(hop_ms):
    rates = range(MIN_SAMPLE_RATE, MAX_SAMPLE_RATE + 1, 25)
    hop_lengths, frame_lengths, fft_lengths, bin_counts = np.array([compute_stft_lengths(r, hop_ms) for r in rates]).T
    assert list(fft_lengths) == [2 * scipy.fft.next_fast_len(length // 2, real=True) for length in frame_lengths]
    assert 2 * hop_lengths.max() <= CONFIG_DTYPE["synthesis_window"].shape[0]
    assert fft_lengths.max() <= CONFIG_DTYPE["twiddles"].shape[0]
    assert bin_counts.max() < CONFIG_DTYPE["lower_band_indices"].shape[0]


def test_guards_share_weights_until_the_last_is_deleted(stored_graph):
    unique_graph = onnx.load_model_from_string(stored_graph)
    unique_graph.doc_string = "not used by other tests"
    first, second = (Guard(Profile((), unique_graph.SerializeToString())) for _ in range(2))
    assert first.profile.guard_graph is second.profile.guard_graph
    weights = weakref.ref(first._weights)
    assert weights() is second._weights is not load_guard_weights(stored_graph)
    del first, second
    gc.collect()
    assert weights() is None


def test_concurrent_guards_do_not_affect_each_other(profile_path):
    clips = [make_noise(16_000, seed=seed) for seed in range(4)]

    def protect_clip(clip):
        return render(Guard(profile_path), clip, 16_000)

    with ThreadPoolExecutor(len(clips)) as executor:
        np.testing.assert_array_equal(list(executor.map(protect_clip, clips)), list(map(protect_clip, clips)))
    assert process_block.targetoptions["nogil"]


def replace_activation(graph):
    next(node for node in graph.node if node.op_type == "Relu").op_type = "Sigmoid"


def change_feature_scale(graph):
    name = next(node for node in graph.node if node.op_type == "Div").input[1]
    constant = next(node for node in graph.node if node.output[0] == name).attribute[0].t
    constant.CopyFrom(onnx.numpy_helper.from_array(np.array(5, np.float32)))


def remove_filter_row(graph):
    filters = graph.initializer[0]
    filters.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(filters)[1:], filters.name))


def mark_tensor_external(graph):
    graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL


@pytest.mark.parametrize(
    ("modify_graph", "expected_message"),
    [
        (replace_activation, "expected the operators"),
        (change_feature_scale, "expected the feature constants"),
        (remove_filter_row, "expected layers of the shapes"),
        (mark_tensor_external, "refers to an external file"),
    ],
)
def test_graph_of_another_network_is_rejected(stored_graph, modify_graph, expected_message):
    model = onnx.load_model_from_string(stored_graph)
    modify_graph(model.graph)
    with pytest.raises(ProfileError, match=expected_message):
        Guard(Profile((), model.SerializeToString()))
