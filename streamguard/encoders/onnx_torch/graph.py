"""The executor's representation of an ONNX graph: nodes in execution order, and constants as tensors."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Self

import onnx
import torch
from torch import Tensor


@dataclass(eq=False)
class Node:
    op_type: str
    inputs: list[str]  # An empty name is an omitted optional input.
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Graph:
    """A graph with one output. `nodes` is in execution order."""

    nodes: list[Node]
    constants: dict[str, Tensor]
    output_name: str

    @classmethod
    def from_proto(cls, proto: onnx.GraphProto, output_name: str) -> Self:
        """Return the part of `proto` that `output_name` depends on."""
        nodes = [
            Node(node.op_type, list(node.input), list(node.output), dict(map(_convert_attribute, node.attribute)))
            for node in proto.node
        ]
        graph = cls(nodes, {tensor.name: _convert_tensor(tensor) for tensor in proto.initializer}, output_name)
        graph.remove_unused()
        for node in graph.nodes:
            if node.op_type == "Constant":
                graph.constants[node.outputs[0]] = torch.as_tensor(*node.attributes.values())
            elif node.op_type == "Split":
                node.attributes["num_outputs"] = len(node.outputs)
        graph.nodes = [node for node in graph.nodes if node.op_type != "Constant"]
        return graph

    def remove_unused(self) -> None:
        """Remove the nodes and constants that the output does not depend on."""
        required_names = {self.output_name}
        reversed_nodes = []
        for node in reversed(self.nodes):
            if not required_names.isdisjoint(node.outputs):
                required_names.update(filter(None, node.inputs))
                reversed_nodes.append(node)
        self.nodes = reversed_nodes[::-1]
        self.constants = {name: value for name, value in self.constants.items() if name in required_names}

    def find_producers(self) -> dict[str, Node]:
        """Return the node that computes each tensor."""
        return {name: node for node in self.nodes for name in node.outputs if name}

    def find_fusible_producers(self) -> dict[str, Node]:
        """Like `find_producers`, for the intermediate tensors that are read exactly once."""
        read_counts: dict[str, int] = defaultdict(int, {self.output_name: 1})
        for node in self.nodes:
            for name in node.inputs:
                read_counts[name] += 1
        return {name: node for name, node in self.find_producers().items() if read_counts[name] == 1}

    def add_constant(self, value: Tensor) -> str:
        """Store `value` under a new name, and return the name."""
        name = f"streamguard.constant.{id(value)}"
        while name in self.constants:
            name += "_"
        self.constants[name] = value
        return name


def _convert_tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


def _convert_attribute(proto: onnx.AttributeProto) -> tuple[str, Any]:
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, onnx.TensorProto):
        return proto.name, _convert_tensor(value)
    return proto.name, value.decode() if isinstance(value, bytes) else value
