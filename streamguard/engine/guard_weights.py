"""Reads a guard network's weights from its ONNX graph, into the layout of `streamguard_kernels.network`."""

import threading
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
from streamguard_kernels import network
from streamguard_kernels.jit import Floats

from streamguard.config.constants import GUARD_BAND_COUNT, GUARD_BIN_COUNT
from streamguard.errors import ProfileError

_ARITHMETIC_OPERATORS = (
    *("MatMul", "Add", "Log", "ReduceMean", "Sub", "Div", "Add", "Div"),  # features
    *("MatMul", "Add", "Relu", "LSTM", "MatMul", "Add", "Relu", "MatMul", "Add", "Tanh"),
)
# These only rearrange values, and differ between releases of torch's exporter.
_LAYOUT_OPERATORS = {
    *("Cast", "Concat", "Expand", "Gather", "Identity", "Reshape"),
    *("Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}
_ALIGNMENT_BYTES = 64


@dataclass(frozen=True, eq=False)
class GuardWeights:
    """The `values` that the kernels take and never modify, and the serialized ONNX `graph` that they were read from."""

    graph: bytes
    values: Floats


_weights_by_graph = WeakValueDictionary[bytes, GuardWeights]()
_lock = threading.Lock()


def load_guard_weights(graph: bytes) -> GuardWeights:
    """Return the weights of the serialized ONNX `graph`. Equal graphs share one object for as long as it is in use.

    Raises:
        ProfileError: `graph` is not that of a guard network.
    """
    with _lock:
        weights = _weights_by_graph.get(graph)
        if weights is None:
            try:
                values = _pack_layers(_build_layers(_read_parameters(graph)))
            except Exception as error:  # protobuf's, onnx's and numpy's exceptions have no narrower common base class.
                raise ProfileError(f"the profile's guard does not run: {error}") from error
            weights = _weights_by_graph[graph] = GuardWeights(graph, values)
        return weights


def _read_parameters(graph: bytes) -> list[np.ndarray]:
    """Return the constant operands of the arithmetic operators, in order. Their names depend on the exporter."""
    import onnx  # The import is slow, and most commands load no guard.

    model = onnx.load_model_from_string(graph).graph
    constants = {tensor.name: tensor for tensor in model.initializer}
    operators, tensors = [], []
    for node in model.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:  # The exporter stores equal tensors once.
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type not in _LAYOUT_OPERATORS:
            operators.append(node.op_type)
            tensors += [constants[name] for name in node.input if name in constants]
    if tuple(operators) != _ARITHMETIC_OPERATORS:
        raise ValueError(f"expected the operators {' '.join(_ARITHMETIC_OPERATORS)}, got {' '.join(operators[:30])}")
    if any(map(onnx.external_data_helper.uses_external_data, tensors)):
        raise ValueError("a tensor refers to an external file")
    return [onnx.numpy_helper.to_array(tensor) for tensor in tensors]


def _build_layers(parameters: list[np.ndarray]) -> list[np.ndarray]:
    """Return each layer as a matrix (1 + inputs, outputs). The kernels check no bounds, so every shape is validated."""
    filters, mel_floor, *scales = parameters[:5]
    expected_scales = [network.LOG_MEL_SCALE, network.LEVEL_OFFSET, network.LEVEL_SCALE]
    if scales != expected_scales:
        raise ValueError(f"expected the feature constants {expected_scales}, got {list(map(float, scales))}")
    projection, projection_bias, (input_weights,), (recurrent_weights,), (gate_biases,), *head = parameters[5:]
    hidden, hidden_bias, output, output_bias = head
    layers = [
        np.vstack([np.full(filters.shape[1], mel_floor), filters]),
        np.vstack([projection_bias, projection]),
        np.vstack([gate_biases.reshape(2, -1).sum(axis=0), input_weights.T, recurrent_weights.T]),
        np.vstack([hidden_bias, hidden]),
        np.vstack([output_bias, output]),
    ]
    sizes = filters.shape[1], projection.shape[1], recurrent_weights.shape[1], hidden.shape[1]
    if not all(1 <= size <= network.MAX_LAYER_SIZE for size in sizes):
        raise ValueError(f"the layer sizes are {sizes}; the limits are 1 and {network.MAX_LAYER_SIZE}")
    mel_count, projection_size, lstm_size, hidden_size = sizes
    expected_shapes = [
        (GUARD_BIN_COUNT, mel_count),
        (mel_count + 1, projection_size),
        (projection_size + lstm_size, network.GATE_COUNT * lstm_size),
        (projection_size + lstm_size, hidden_size),
        (hidden_size, GUARD_BAND_COUNT),
    ]
    if (shapes := [layer[1:].shape for layer in layers]) != expected_shapes:
        raise ValueError(f"expected layers of the shapes {expected_shapes}, got {shapes}")
    return layers


def _pack_layers(layers: list[np.ndarray]) -> Floats:
    header = np.zeros(network.HEADER_LENGTH)
    header[: len(layers)] = [layer.shape[1] for layer in layers]
    length = len(header) + sum(layer.size for layer in layers)
    memory = np.empty(length + _ALIGNMENT_BYTES, np.float32)
    values = memory[-memory.ctypes.data % _ALIGNMENT_BYTES // memory.itemsize :][:length]
    np.concatenate([header, *(layer.ravel() for layer in layers)], out=values)
    return values
