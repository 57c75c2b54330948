"""Execution of an ONNX graph with torch operators, which makes it differentiable."""

from collections.abc import Callable
from typing import Any, Self

import onnx
import torch
from torch import Tensor, nn

from streamguard.encoders.onnx_torch.fused_operators import FUSED_OPERATORS
from streamguard.encoders.onnx_torch.graph import Graph, Node
from streamguard.encoders.onnx_torch.operators import OPERATORS
from streamguard.encoders.onnx_torch.rewrites import optimize_graph
from streamguard.errors import EncoderError

_ALL_OPERATORS = OPERATORS | FUSED_OPERATORS
_SHAPE_OPERATORS = {"Shape", "Size"}
# Their inputs after the first are sizes or axes. Those stay on the host, so that reading them does not synchronize.
_HOST_PARAMETER_OPERATORS = {
    *("Expand", "FactorRepeat", "Pad", "RepeatFrames", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"),
    *(name for name in OPERATORS if name.startswith("Reduce")),
}
_SHAPE_CACHE_SIZE = 16
_TensorsByName = dict[str, Tensor]


def _get_data_inputs(node: Node) -> list[tuple[int, str]]:
    """Return (index, name) for the inputs that are data, as opposed to sizes or axes."""
    inputs = list(enumerate(node.inputs))
    if node.op_type == "STFT":
        return inputs[::2]  # The signal and the window.
    return inputs[:1] if node.op_type in _HOST_PARAMETER_OPERATORS else inputs


def _run_node(node: Node, inputs: list[Tensor | None]) -> _TensorsByName:
    try:
        result = _ALL_OPERATORS[node.op_type](*inputs, **node.attributes)
    except (RuntimeError, TypeError, IndexError) as error:
        raise EncoderError(f"no gradient through this use of the ONNX operator {node.op_type}: {error}") from error
    return dict(zip(node.outputs, result if isinstance(result, tuple) else (result,), strict=False))


def _fold_constants(graph: Graph) -> None:
    """Evaluate the nodes that do not depend on the graph's input."""
    remaining_nodes = []
    for node in graph.nodes:
        if all(name in graph.constants for name in node.inputs if name):
            graph.constants |= _run_node(node, [graph.constants[name] if name else None for name in node.inputs])
        else:
            remaining_nodes.append(node)
    graph.nodes = remaining_nodes


class _ExecutionPlan:
    """The immutable, device-independent part of an `OnnxModule`.

    A tensor is dynamic if it depends on the values of the input, and static if it depends at most on the input's shape.
    Static tensors are computed on the host, and are copied to the device only if a dynamic node reads them as data.
    """

    def __init__(self, model: onnx.ModelProto, input_name: str, output_name: str) -> None:
        self.input_name, self.output_name = input_name, output_name
        graph = Graph.from_proto(model.graph, output_name)
        if unsupported := sorted({node.op_type for node in graph.nodes} - OPERATORS.keys()):
            raise EncoderError(f"no gradient through the ONNX operator {', '.join(unsupported)}")
        _fold_constants(graph)
        optimize_graph(graph)
        self.nodes, self.constants = graph.nodes, graph.constants

        self.dynamic_names = {input_name}
        for node in self.nodes:
            if node.op_type not in _SHAPE_OPERATORS and not self.dynamic_names.isdisjoint(node.inputs):
                self.dynamic_names.update(filter(None, node.outputs))
        self.dynamic_nodes = [node for node in self.nodes if node.outputs[0] in self.dynamic_names]
        self.last_consumers = {name: node for node in self.nodes for name in node.inputs if name in self.dynamic_names}
        self.static_data_inputs = {
            node: [(index, name) for index, name in _get_data_inputs(node) if name and name not in self.dynamic_names]
            for node in self.dynamic_nodes
        }
        static_data_names = {name for inputs in self.static_data_inputs.values() for _, name in inputs}
        self.weights = {name: value for name, value in self.constants.items() if name in static_data_names}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a module share the plan, which holds all the weights."""
        return self


class OnnxModule(nn.Module):
    """A graph with one input, as a module that returns the output `output_name`.

    Most nodes of an exported graph only compute shapes. Their results are cached for each input shape.

    Raises:
        EncoderError: The graph uses an unsupported operator.
    """

    def __init__(self, model: onnx.ModelProto, input_name: str, output_name: str) -> None:
        super().__init__()
        self._plan = _ExecutionPlan(model, input_name, output_name)
        self._converted_weights: _TensorsByName | None = None  # Set when the device or dtype is changed.
        # Input shape: (static tensors on the host, static data tensors on the device).
        self._shape_cache: dict[torch.Size, tuple[_TensorsByName, _TensorsByName]] = {}
        # A CUDA graph stores the addresses of these tensors, so they must outlive their entry in `_shape_cache`.
        self._captured_values: list[_TensorsByName] = []

    @property
    def _weights(self) -> _TensorsByName:
        return self._converted_weights or self._plan.weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._converted_weights = {name: fn(value) for name, value in self._weights.items()}
        self._shape_cache = {}
        return self

    def forward(self, x: Tensor) -> Tensor:
        plan = self._plan
        cached = self._shape_cache.get(x.shape)
        static_values, device_values = cached or (plan.constants, dict(self._weights))
        values = {**static_values, plan.input_name: x}
        for node in plan.dynamic_nodes if cached else plan.nodes:
            inputs = [values[name] if name else None for name in node.inputs]
            for index, name in plan.static_data_inputs.get(node, ()):
                if name not in device_values:
                    device_values[name] = values[name].to(x.device, non_blocking=x.is_cuda)
                inputs[index] = device_values[name]
            values.update(_run_node(node, inputs))
            for name in node.inputs:
                if plan.last_consumers.get(name) is node and name != plan.output_name:
                    values.pop(name, None)
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured_values.append(device_values)
        if not cached:
            static_values = {name: value for name, value in values.items() if name not in plan.dynamic_names}
            entries = [*self._shape_cache.items(), (x.shape, (static_values, device_values))]
            self._shape_cache = dict(entries[-_SHAPE_CACHE_SIZE:])  # Replaced, since other threads may be reading it.
        return values[plan.output_name]
