import numpy as np
import pytest

from streamguard.research.evaluation.disk_cache import DiskCache

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize("value", [0.5, "text", ["a", "bc"], MATRIX, MATRIX.T, MATRIX.T[::2]])
def test_miss_does_not_read_file_and_equals_hit(tmp_path, monkeypatch, value):
    cache, clip = DiskCache(tmp_path), np.zeros(3, np.float32)
    with monkeypatch.context() as patch:
        patch.delattr(np, "load")
        computed = cache.get_or_compute("label", lambda _: value, clip)
    loaded = cache.get_or_compute("label", lambda _: pytest.fail("the result was computed twice"), clip)
    np.testing.assert_array_equal(computed, loaded, strict=True)
    assert computed.strides == loaded.strides
