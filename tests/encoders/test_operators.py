"""Comparison of each torch operator with ONNX Runtime."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from streamguard.encoders.onnx_torch.executor import OnnxModule
from streamguard.encoders.onnx_torch.operators import OPERATORS
from streamguard.runtime.onnx_sessions import open_session

rng = np.random.default_rng(0)


def draw_floats(*shape):
    return rng.uniform(0.2, 1.5, shape).astype(np.float32)


def make_ints(*values):
    return np.array(values, np.int64)


X, POSITIVE, MASK = draw_floats(2, 4, 9) - 0.8, draw_floats(2, 4, 9), draw_floats(2, 4, 9) > 0.8
UNARY_OPERATORS = "Abs Ceil Cos Dropout Elu Erf Exp Flatten Floor Gelu GlobalAveragePool GlobalMaxPool HardSigmoid "
UNARY_OPERATORS += "HardSwish Identity IsNaN LeakyRelu LogSoftmax LpNormalization Neg Relu Shape Sigmoid Sign"
UNARY_OPERATORS += " Sin Size Softmax Softplus Tanh Transpose"
BINARY_OPERATORS = "Add CastLike Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul PRelu Sub Sum"
CASES = [
    *((name, [X], {}) for name in UNARY_OPERATORS.split()),
    *((name, [POSITIVE], {}) for name in ("Log", "Reciprocal", "Sqrt")),
    *((name, [X, draw_floats(4, 1)], {}) for name in BINARY_OPERATORS.split()),
    *((name, [MASK, MASK[::-1].copy()], {}) for name in ("And", "Or")),
    *((name, [X, make_ints(0, -1)], {"keepdims": 0}) for name in OPERATORS if name.startswith("Reduce")),
    ("ReduceMean", [X], {}),
    ("AveragePool", [X], {"kernel_shape": [4], "strides": [4], "ceil_mode": 1}),
    ("AveragePool", [X], {"kernel_shape": [3], "pads": [1, 1], "count_include_pad": 1}),
    ("MaxPool", [X[None]], {"kernel_shape": [2, 3], "strides": [1, 2]}),
    ("BatchNormalization", [X, draw_floats(4), draw_floats(4), draw_floats(4), draw_floats(4)], {"epsilon": 0.1}),
    ("InstanceNormalization", [X, draw_floats(4), draw_floats(4)], {}),
    ("LayerNormalization", [X, draw_floats(9), draw_floats(9)], {}),
    ("Cast", [X * 9], {"to": onnx.TensorProto.INT32}),
    ("Clip", [X, None, np.float32(0.1)], {}),
    ("Concat", [X, POSITIVE], {"axis": 1}),
    ("ConstantOfShape", [make_ints(2, 3)], {"value": numpy_helper.from_array(make_ints(7))}),
    ("Conv", [X, draw_floats(6, 2, 3), draw_floats(6)], {"group": 2, "dilations": [2], "pads": [3, 0]}),
    ("Conv", [X, draw_floats(6, 4, 4)], {"auto_pad": "SAME_UPPER", "strides": [2]}),
    ("Conv", [X[None], draw_floats(3, 2, 2, 3)], {"auto_pad": "SAME_LOWER"}),
    ("Div", [make_ints(7, -7), make_ints(2)], {}),
    ("Expand", [draw_floats(4, 1), make_ints(2, 1, 3)], {}),
    ("Gather", [X, make_ints([0, -1], [2, 2])], {"axis": -1}),
    ("Gather", [X, np.int64(1)], {"axis": 1}),
    ("Gemm", [X[0], draw_floats(5, 9), draw_floats(5)], {"transB": 1, "alpha": 2.0, "beta": 0.5}),
    (
        "LSTM",
        [X, draw_floats(2, 12, 9) - 1, draw_floats(2, 12, 3) - 1, draw_floats(2, 24) - 1],
        {"hidden_size": 3, "direction": "bidirectional"},
    ),
    (
        "GRU",
        [X, draw_floats(1, 9, 9) - 1, draw_floats(1, 9, 3) - 1, draw_floats(1, 18) - 1],
        {"hidden_size": 3, "linear_before_reset": 1},
    ),
    ("STFT", [draw_floats(2, 40, 1), np.int64(5), draw_floats(16)], {}),
    ("Einsum", [X, POSITIVE], {"equation": "bct,bdt->bcd"}),
    ("Mish", [X], {}),
    ("MatMul", [X, draw_floats(9, 2)], {}),
    ("Mod", [make_ints(7, -7), make_ints(3)], {}),
    ("Not", [MASK], {}),
    *(("Pad", [X, make_ints(0, 0, 2, 0, 1, 3)], {"mode": mode}) for mode in ("constant", "reflect", "edge", "wrap")),
    ("Pad", [X, make_ints(1, 2), np.float32(3), make_ints(-1)], {}),
    ("Pow", [X, np.float32(2)], {}),
    ("Range", [np.int64(1), np.int64(9), np.int64(3)], {}),
    ("Reshape", [X, make_ints(0, -1)], {}),
    ("Slice", [X, make_ints(1, -2), make_ints(2**63 - 1, -(2**63)), make_ints(1, -1), make_ints(2, -3)], {}),
    ("Split", [X, make_ints(9)], {"axis": 2}),
    ("Squeeze", [X[:1, :1], make_ints(1)], {}),
    ("Tile", [X, make_ints(1, 2, 1)], {}),
    ("Unsqueeze", [X, make_ints(-1, 0)], {}),
    ("Where", [MASK, X, np.float32(2)], {}),
]


def test_every_operator_has_a_test_case():
    assert {case[0] for case in CASES} == OPERATORS.keys()


@pytest.mark.parametrize(("name", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_operator_matches_onnx_runtime(name, inputs, attributes):
    input_names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    graph_input, *initializers = (
        numpy_helper.from_array(np.asarray(value), input_name)
        for input_name, value in zip(input_names, inputs, strict=True)
        if input_name
    )
    graph = helper.make_graph(
        [helper.make_node(name, input_names, ["y"], **attributes)],
        name,
        [helper.make_tensor_value_info("x0", graph_input.data_type, graph_input.dims)],
        [helper.make_empty_tensor_value_info("y")],
        initializers,
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
    (expected,) = open_session(model.SerializeToString(), gpu=False).run(None, {"x0": np.asarray(inputs[0])})
    actual = OnnxModule(model, "x0", "y")(torch.tensor(inputs[0])).numpy()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
