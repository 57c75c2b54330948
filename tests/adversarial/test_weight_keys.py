"""Loading a shipped weight file and saving it again must reproduce its keys, values and metadata."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from streamguard.adversarial.base_guard import BaseGuard
from streamguard.adversarial.guard_network import GuardNetwork
from streamguard.adversarial.surrogates.ensemble import SURROGATE_DIRECTORY
from streamguard.adversarial.surrogates.network import SurrogateEncoder
from streamguard.anonymize.f0_controller import F0_CONTROLLER_PATH, F0Controller
from streamguard.anonymize.prior import PriorEncoder
from streamguard.config.constants import BASE_GUARD_WEIGHTS_PATH, WARM_START_WEIGHTS_PATH
from streamguard.config.system import load_system


def assert_safetensors_equal(actual_path, expected_path):
    np.testing.assert_equal(load_file(actual_path), load_file(expected_path))
    with safe_open(actual_path, "np") as actual, safe_open(expected_path, "np") as expected:
        assert actual.metadata() == expected.metadata()


@pytest.mark.parametrize(
    ("model_class", "shipped_path"),
    [(BaseGuard, BASE_GUARD_WEIGHTS_PATH), (GuardNetwork, WARM_START_WEIGHTS_PATH), (F0Controller, F0_CONTROLLER_PATH)],
)
def test_npz_weights_round_trip(model_class, shipped_path, tmp_path):
    model_class.from_weights(shipped_path).save_weights(tmp_path / "saved.npz")
    with np.load(tmp_path / "saved.npz") as actual, np.load(shipped_path) as expected:
        np.testing.assert_equal(dict(actual), dict(expected))


def test_surrogate_weights_round_trip(tmp_path):
    shipped_path = SURROGATE_DIRECTORY / "blend.safetensors"  # The only architecture with every type of block.
    network = SurrogateEncoder(SurrogateEncoder.from_weights(shipped_path).config)
    network.load_weights(shipped_path)
    network.save_weights(tmp_path / "saved.safetensors")
    assert_safetensors_equal(tmp_path / "saved.safetensors", shipped_path)


def test_prior_encoder_weights_round_trip(tmp_path):
    system = load_system("units")
    PriorEncoder.from_weights(system.bottleneck, system.weights_path).save_weights(tmp_path / "saved.safetensors")
    assert_safetensors_equal(tmp_path / "saved.safetensors", system.weights_path)
