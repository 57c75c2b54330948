from dataclasses import replace

import numpy as np
import pytest

from streamguard.encoders.config import EncoderConfig
from streamguard.encoders.encoder import Encoder
from streamguard.encoders.loading import load_encoder


@pytest.mark.parametrize("sample_count", [1, 500, 40_000])
def test_short_and_silent_input_has_unit_embedding(ge2e_encoder, campplus_path, sample_count):
    for encoder in (ge2e_encoder, load_encoder(campplus_path)):
        embedding = encoder.embed(np.zeros(sample_count, np.float32))
        assert np.linalg.norm(embedding) == pytest.approx(1, abs=1e-4)


def test_batched_segments_equal_single_embeddings(ge2e_encoder, speech):
    lengths = [4000, 31_519, 31_520, 43_839, 43_840, *range(44_000, 60_000, 2000)]
    waveforms = [speech[3000 * index :][:length] for index, length in enumerate(lengths)]
    untrimmed_encoder = replace(ge2e_encoder, config=ge2e_encoder.config.model_copy(update={"trims_silence": False}))
    for encoder in (ge2e_encoder, untrimmed_encoder):
        expected = [encoder.embed(waveform, repeat_short=True) for waveform in waveforms]
        np.testing.assert_allclose(encoder.embed_segments(waveforms), expected, atol=1e-5)


def compute_row_features(waveforms):
    return waveforms[:, :8] - waveforms.mean(axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("run_model", "expected_batch_size"),
    [
        (compute_row_features, 5),
        (lambda waveforms: compute_row_features(waveforms.reshape(1, waveforms.shape[1])), 1),
        (lambda waveforms: compute_row_features(waveforms.reshape(1, -1)), 1),
        (lambda waveforms: waveforms[:, :8] - waveforms.max(), 1),
    ],
    ids=["independent_rows", "fails_on_batch", "concatenates_rows", "statistic_over_batch"],
)
def test_segments_are_batched_only_if_model_supports_it(speech, run_model, expected_batch_size):
    input_shapes = []

    def record_input_shape(waveforms):
        input_shapes.append(waveforms.shape)
        return run_model(waveforms)

    encoder = Encoder("custom", EncoderConfig(), record_input_shape, None, None)
    lengths = [48_000, 30_000, 900, *[48_000] * 11]
    waveforms = [speech[3000 * index :][:length] for index, length in enumerate(lengths)]
    expected = [encoder.embed(waveform, repeat_short=True) for waveform in waveforms]
    np.testing.assert_allclose(encoder.embed_segments(waveforms), expected, atol=1e-6)
    assert max(count for count, length in input_shapes if length == 48_000) == expected_batch_size


def test_batched_campplus_segments_equal_single_embeddings(campplus_path, speech):
    encoder, waveforms = load_encoder(campplus_path), [speech[:33_000], speech[50_000:83_000]]
    expected = [encoder.embed(waveform) for waveform in waveforms]
    np.testing.assert_allclose(encoder.embed_segments(waveforms), expected, atol=1e-5)
