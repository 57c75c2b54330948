"""Guard networks with a known output, and a guard preset that trains quickly."""

from functools import cache

from tests.support.paths import STORED_PROFILE_PATH

# The released preset has no surrogates and no search for the gains' scale, which would take most of a test's time.
RELEASED_LIVE_PRESET_PATH = STORED_PROFILE_PATH.parent / "0.1.0" / "presets" / "live.yaml"
ONE_STEP_GUARD_YAML = f"""extends: {RELEASED_LIVE_PRESET_PATH}
description: One training step
encoders: [ge2e]
enrolment: {{steps: 1}}"""


@cache
def make_constant_guard(normalized_gain):
    """Return the ONNX graph of a guard whose output layer gives `normalized_gain` for every band and input."""
    from streamguard.adversarial.guard_network import GuardNetwork

    network = GuardNetwork()
    network.output_layer.weight.data[:] = 0
    network.output_layer.bias.data[:] = normalized_gain
    return network.to_onnx()


def make_config_without_normalization(*arguments):
    """Like `make_guard_config`, but the network's input keeps its level, as it does in training."""
    from streamguard.engine.guard_config import make_guard_config

    configs = make_guard_config(*arguments).copy()
    configs["min_input_peak"], configs["max_input_peak"] = 1e-30, 1e30
    return configs
