"""Graph rewrites that reduce the cost of the forward and backward pass, and change results only by rounding.

A rule modifies a node in place, so the execution order stays valid. The nodes that it bypasses are removed afterwards.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from streamguard.encoders.onnx_torch.graph import Graph, Node
from streamguard.encoders.onnx_torch.operators import compute_scale_and_shift

_Producers = dict[str, Node]
_ELEMENTWISE_OPERATORS = {"HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}


def optimize_graph(graph: Graph) -> None:
    """Apply all rules to `graph` in place. Weights must already be constants."""
    rules: list[Callable[[Graph, Node, _Producers], None]] = [
        _convert_batch_norm,
        _fold_scale_shift_into_conv,
        _convert_pointwise_conv,
        _fuse_relu,
        _fuse_preactivation,
        _convert_conv_weight_layout,
    ]
    for rule in rules:
        producers = graph.find_fusible_producers()
        for node in graph.nodes:
            rule(graph, node, producers)
        graph.remove_unused()
    _defer_frame_repeats(graph)


def _match_producer(producers: _Producers, name: str, *op_types: str) -> Node | None:
    producer = producers.get(name)
    return producer if producer and producer.op_type in op_types else None


def _get_constant_parameters(graph: Graph, node: Node) -> list[Tensor]:
    """Return the inputs of `node` after the first if all of them are constants, else an empty list."""
    names = list(filter(None, node.inputs[1:]))
    return [graph.constants[name] for name in names] if all(name in graph.constants for name in names) else []


def _get_weight_and_bias(graph: Graph, conv: Node) -> tuple[Tensor, Tensor] | None:
    match _get_constant_parameters(graph, conv):
        case [weight]:
            return weight, weight.new_zeros(len(weight))
        case [weight, bias]:
            return weight, bias
    return None


def _redefine_node(graph: Graph, node: Node, op_type: str, source: str, *parameters: Tensor) -> None:
    node.op_type, node.inputs, node.attributes = op_type, [source, *map(graph.add_constant, parameters)], {}


def _convert_batch_norm(graph: Graph, node: Node, _: _Producers) -> None:
    if node.op_type == "BatchNormalization" and (parameters := _get_constant_parameters(graph, node)):
        scale_and_shift = compute_scale_and_shift(*parameters, **node.attributes)
        _redefine_node(graph, node, "ScaleShift", node.inputs[0], *scale_and_shift)


def _fold_scale_shift_into_conv(graph: Graph, node: Node, producers: _Producers) -> None:
    conv = _match_producer(producers, node.inputs[0], "Conv") if node.op_type == "ScaleShift" else None
    if conv and (parameters := _get_weight_and_bias(graph, conv)):
        (weight, bias), (scale, shift) = parameters, _get_constant_parameters(graph, node)
        scaled_weight = weight * scale.view(-1, *[1] * (weight.ndim - 1))
        _redefine_node(graph, node, "Conv", conv.inputs[0], scaled_weight, bias * scale + shift)
        node.attributes = conv.attributes


def _convert_pointwise_conv(graph: Graph, node: Node, _: _Producers) -> None:
    parameters = _get_weight_and_bias(graph, node) if node.op_type == "Conv" else None
    if not parameters or node.attributes.get("group", 1) != 1 or any(node.attributes.get("pads", [])):
        return
    weight, bias = parameters
    if weight.shape[2:] == (1,) and node.attributes.get("strides", [1]) == [1]:
        _redefine_node(graph, node, "PointwiseConv", node.inputs[0], weight[..., 0].T.contiguous(), bias)


def _fuse_relu(_: Graph, node: Node, producers: _Producers) -> None:
    if node.op_type != "Relu":
        return
    if producer := _match_producer(producers, node.inputs[0], "Add", "Conv", "PointwiseConv", "ScaleShift"):
        node.op_type, node.inputs = producer.op_type, list(producer.inputs)
        node.attributes = producer.attributes | {"relu": True}


def _fuse_preactivation(graph: Graph, node: Node, producers: _Producers) -> None:
    activation = _match_producer(producers, node.inputs[0], "ScaleShift") if node.op_type == "PointwiseConv" else None
    if activation and activation.attributes.get("relu"):
        weight, scale = graph.constants[node.inputs[1]], graph.constants[activation.inputs[1]]
        backward_weight = graph.add_constant((weight.T * scale).contiguous())
        node.op_type, node.inputs = "PreactivatedConv", [*activation.inputs, *node.inputs[1:], backward_weight]


def _convert_conv_weight_layout(graph: Graph, node: Node, _: _Producers) -> None:
    """Store the weight as channels-last, to which torch would otherwise convert it on every call."""
    if node.op_type == "Conv" and (weight := graph.constants.get(node.inputs[1])) is not None:
        node.inputs[1] = graph.add_constant(weight.movedim(1, -1).contiguous().movedim(-1, 1))


def _defer_frame_repeats(graph: Graph) -> None:
    """Where pooled frames are repeated to the original frame rate, run the framewise nodes that follow first.

    Those nodes then process one frame for each pooling window, as in the context-aware masks of CAM++.
    """
    all_producers, producers = graph.find_producers(), graph.find_fusible_producers()
    pending_repeats: dict[str, Node] = {}  # By output name.
    nodes = []
    for node in graph.nodes:
        output_name = node.outputs[0]
        frames_name = f"{output_name}.before_repeat"
        repeated_names = [name for name in node.inputs if name in pending_repeats and name in producers]
        if repeat_inputs := _match_frame_repeat(graph, node, producers, all_producers):
            count_name = f"{output_name}.repeat_count"
            nodes.append(Node("FactorRepeat", repeat_inputs, [frames_name, count_name]))
            repeat_parameters = [count_name, *node.inputs[1:3]]
        elif len(repeated_names) == 1 and _is_framewise(graph, node, repeated_names[0], all_producers):
            source_name, *repeat_parameters = pending_repeats[repeated_names[0]].inputs
            inputs = [source_name if name in repeated_names else name for name in node.inputs]
            nodes.append(replace(node, inputs=inputs, outputs=[frames_name]))
        else:
            nodes.append(node)
            continue
        pending_repeats[output_name] = Node("RepeatFrames", [frames_name, *repeat_parameters], [output_name])
        nodes.append(pending_repeats[output_name])
    graph.nodes = nodes
    graph.remove_unused()


def _get_integers(graph: Graph, node: Node, input_index: int, attribute_name: str) -> list[int] | None:
    """Return a parameter that is an input or an attribute, depending on the opset. None if absent or not constant."""
    if len(node.inputs) <= input_index:
        return node.attributes.get(attribute_name)
    value = graph.constants.get(node.inputs[input_index])
    return None if value is None else torch.atleast_1d(value).tolist()


def _match_frame_repeat(graph: Graph, node: Node, producers: _Producers, all_producers: _Producers) -> list[str] | None:
    """Match a 1-D pooling, Unsqueeze, Expand, Reshape and `node`, a Slice of the frames.

    Returns:
        The names of the pooled tensor and of the shapes for Expand and Reshape, or None.
    """
    if node.op_type != "Slice" or _get_integers(graph, node, 3, "") not in ([2], [-1]):
        return None
    if len(node.inputs) > 4 and _get_integers(graph, node, 4, "") != [1]:
        return None
    reshape = _match_producer(producers, node.inputs[0], "Reshape")
    expand = reshape and _match_producer(producers, reshape.inputs[0], "Expand")
    unsqueeze = expand and _match_producer(producers, expand.inputs[0], "Unsqueeze")
    if not (reshape and expand and unsqueeze) or _get_integers(graph, unsqueeze, 1, "axes") not in ([3], [-1]):
        return None
    pool = _match_producer(all_producers, unsqueeze.inputs[0], "AveragePool", "MaxPool")
    shape = _match_producer(all_producers, reshape.inputs[1], "Concat")
    if not (pool and shape) or len(pool.attributes["kernel_shape"]) != 1 or len(shape.inputs) != 3:
        return None
    return [unsqueeze.inputs[0], expand.inputs[1], reshape.inputs[1]]


def _is_framewise(graph: Graph, node: Node, input_name: str, producers: _Producers) -> bool:
    """Return whether `node` applies the same function to each frame of `input_name`."""
    if node.op_type not in ("Add", "Mul", "Sub"):
        return node.op_type in {*_ELEMENTWISE_OPERATORS, "PointwiseConv", "PreactivatedConv", "ScaleShift"}
    (operand_name,) = set(node.inputs) - {input_name}
    mean = _match_producer(producers, operand_name, "ReduceMean")
    return bool(mean and mean.attributes.get("keepdims", 1) and _get_integers(graph, mean, 1, "axes") == [-1])
