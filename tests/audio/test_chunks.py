import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamguard.audio.chunks import count_chunks, join_chunks, split_into_chunks
from tests.support.signals import make_noise


@given(sample_count=st.integers(1, 20_000), block_length=st.integers(1, 9000), channel_count=st.integers(1, 3))
def test_join_inverts_split(sample_count, block_length, channel_count):
    audio = make_noise(sample_count, channel_count)
    blocks = np.split(audio, range(block_length, sample_count, block_length))
    chunks = list(split_into_chunks(blocks, sample_count, 100, channel_count))
    assert len(chunks) == count_chunks(sample_count, 100, channel_count)
    for chunk in chunks:
        assert len(chunk.audio) <= 3200
        np.testing.assert_array_equal(chunk.audio, audio[chunk.start_sample :][: len(chunk.audio)])
    np.testing.assert_array_equal(np.concatenate(list(join_chunks(chunks))), audio)


def test_join_crossfades_chunk_boundaries():
    chunks = split_into_chunks([np.zeros((50_000, 1), np.float32)], 50_000, 1000, 1)
    offset_chunks = (chunk.with_audio(chunk.audio + chunk.index) for chunk in chunks)
    joined = np.concatenate(list(join_chunks(offset_chunks)))
    assert (joined[0], joined[-1]) == (0, 1)
    assert np.abs(np.diff(joined, axis=0)).max() < 0.06
