"""Inference of the guard network: log-mel features, one LSTM layer with a skip connection, and a two-layer head.

`weights` is one flat array. Its header holds the output size of each of the five layers: mel
filters, projection, LSTM gates, hidden layer and output layer. Each layer follows as a matrix of shape
(1 + inputs, outputs), whose first row is the bias. The gates are in ONNX's order: input, output, forget, cell.
"""

import math

import numpy as np
from numba import uintp

from streamguard_kernels.jit import Floats, Record, make_view, realtime_kernel, subroutine

HEADER_LENGTH = 16  # One cache line, which keeps the matrices aligned.
MAX_LAYER_SIZE = 2048
GATE_COUNT = 4
# The features are (log_mels - level) / LOG_MEL_SCALE and (level + LEVEL_OFFSET) / LEVEL_SCALE.
LOG_MEL_SCALE, LEVEL_OFFSET, LEVEL_SCALE = 2, 13, 3

_GROUP_SIZE = 8  # Rows of a matrix that one pass over the output accumulates.
NETWORK_STATE_FIELDS = [
    ("cell", np.float32, MAX_LAYER_SIZE),
    ("activations", np.float32, 2 * MAX_LAYER_SIZE),  # The projection, then the LSTM's hidden state.
    # The others are working memory.
    ("layer_output", np.float32, GATE_COUNT * MAX_LAYER_SIZE),
    ("row_indices", np.uint32, 2 * MAX_LAYER_SIZE + _GROUP_SIZE),
    ("row_scales", np.float32, 2 * MAX_LAYER_SIZE + _GROUP_SIZE),
]

_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_TANH_SATURATION = np.float32(9)  # Above it, tanh rounds to 1 in float32.
# The [7/6] Padé approximant of tanh(x) / x, as polynomials in x².
_NUMERATOR = tuple(np.float32(value / 135135) for value in (17325, 378, 1))
_DENOMINATOR = tuple(np.float32(value / 135135) for value in (62370, 3150, 28))


@realtime_kernel
def compute_tanh(x: np.float32) -> np.float32:
    """Return tanh(x) within 1e-6. Unlike libm's, this function can be vectorized."""
    x = _TANH_SATURATION if x > _TANH_SATURATION else x
    x = -_TANH_SATURATION if x < -_TANH_SATURATION else x
    quarter = x * np.float32(0.25)
    square = quarter * quarter
    p = quarter * (_ONE + square * (_NUMERATOR[0] + square * (_NUMERATOR[1] + square * _NUMERATOR[2])))
    q = _ONE + square * (_DENOMINATOR[0] + square * (_DENOMINATOR[1] + square * _DENOMINATOR[2]))
    # Apply tanh(2y) = 2 tanh(y) / (1 + tanh(y)²) twice to p / q.
    p, q = (p + p) * q, p * p + q * q
    return (p + p) * q / (p * p + q * q)


@subroutine
def _apply_layer(weights: Floats, inputs: Floats, state: Record, out: Floats) -> int:
    """Apply the affine layer at the start of `weights`, and return its weight count. `out` may overlap `inputs`.

    Reading the matrix takes most of a guard's time, so the rows of the inputs that a ReLU set to 0 are skipped.
    """
    matrix = make_view(weights, (1 + inputs.size, out.size), np.float32)
    rows, scales, row_count = state.row_indices, state.row_scales, 0
    for k in range(inputs.size):
        rows[row_count], scales[row_count] = 1 + k, inputs[k]
        row_count += inputs[k] != 0
    for k in range(_GROUP_SIZE):
        rows[row_count + k], scales[row_count + k] = 0, 0
    for j in range(out.size):
        out[j] = matrix[0, j]
    for group in range((row_count + _GROUP_SIZE - 1) // _GROUP_SIZE):
        k = group * _GROUP_SIZE
        r0, r1, r2, r3, r4, r5, r6, r7 = rows[k : k + _GROUP_SIZE]
        s0, s1, s2, s3, s4, s5, s6, s7 = scales[k : k + _GROUP_SIZE]
        for j in range(out.size):
            first_sum = s0 * matrix[r0, j] + s1 * matrix[r1, j] + s2 * matrix[r2, j] + s3 * matrix[r3, j]
            second_sum = s4 * matrix[r4, j] + s5 * matrix[r5, j] + s6 * matrix[r6, j] + s7 * matrix[r7, j]
            out[j] += first_sum + second_sum
    return matrix.size


@subroutine
def _apply_relu(values: Floats) -> None:
    for k in range(values.size):
        values[k] = _ZERO if values[k] < 0 else values[k]  # Propagates NaN.


@subroutine
def run_network(weights: Floats, power: Floats, state: Record, out: Floats) -> None:
    """Run one step from `power` (bins,) to the normalized gains `out` (bands,), and update `state`."""
    mel_count, projection_size, hidden_size = int(weights[0]), int(weights[1]), int(weights[3])
    lstm_size = int(weights[2]) // GATE_COUNT

    features = state.layer_output[: mel_count + 1]
    offset = HEADER_LENGTH + _apply_layer(weights[HEADER_LENGTH:], power, state, features[:mel_count])
    level = _ZERO
    for k in range(mel_count):
        features[k] = math.log(features[k])
        level += features[k] / np.float32(mel_count)
    for k in range(mel_count):
        features[k] = (features[k] - level) / np.float32(LOG_MEL_SCALE)
    features[mel_count] = (level + LEVEL_OFFSET) / LEVEL_SCALE

    activations = state.activations[: projection_size + lstm_size]
    offset += _apply_layer(weights[offset:], features, state, activations[:projection_size])
    _apply_relu(activations[:projection_size])

    offset += _apply_layer(weights[offset:], activations, state, state.layer_output[: GATE_COUNT * lstm_size])
    gates = state.layer_output
    for k in range(GATE_COUNT * lstm_size):
        scale = _HALF if k < 3 * lstm_size else _ONE  # sigmoid(x) = (tanh(x / 2) + 1) / 2
        gates[k] = scale * compute_tanh(scale * gates[k]) + (_ONE - scale)
    cell, lstm_output = state.cell, activations[projection_size:]
    for k in range(lstm_size):
        cell[k] = gates[uintp(2 * lstm_size + k)] * cell[k] + gates[k] * gates[uintp(3 * lstm_size + k)]
        lstm_output[k] = gates[uintp(lstm_size + k)] * compute_tanh(cell[k])

    hidden = state.layer_output[:hidden_size]
    offset += _apply_layer(weights[offset:], activations, state, hidden)
    _apply_relu(hidden)
    _apply_layer(weights[offset:], hidden, state, out)
    for k in range(out.size):
        out[k] = compute_tanh(out[k])


@subroutine
def clip_network_state(state: Record, bound: float) -> None:
    """Clip the LSTM's state to ±`bound`, and replace NaN by 0."""
    for values in (state.cell[:], state.activations[:]):
        for k in range(values.size):
            values[k] = 0 if math.isnan(values[k]) else min(max(values[k], -bound), bound)
