import pytest

from streamguard.protection.gain_scale_search import find_gain_scale


@pytest.mark.parametrize(
    ("unscaled_pesq", "min_protected_scale", "expected_pesq_range"),
    [
        pytest.param(4.2, 0, (3.95, 4.0), id="protected and above the target"),
        pytest.param(3.2, 0, (3.95, 4.0), id="protected and under the target"),
        pytest.param(4.0, 1.2, (3.75, 3.85), id="protected between the target and the minimum"),
        pytest.param(4.0, 9, (3.7, 3.76), id="never protected"),
        pytest.param(3.2, 1, (3.7, 3.76), id="protected only under the minimum"),
    ],
)
def test_scale_trades_quality_for_protection_down_to_min_pesq(unscaled_pesq, min_protected_scale, expected_pesq_range):
    def measure_pesq(scale):
        return 4.64 - (4.64 - unscaled_pesq) * scale**1.2

    scale = find_gain_scale(measure_pesq, lambda scale: scale < min_protected_scale, target_pesq=3.95, min_pesq=3.7)
    assert expected_pesq_range[0] <= measure_pesq(scale) <= expected_pesq_range[1]
