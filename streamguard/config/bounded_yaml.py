"""A YAML parser with limits of size and nesting, so that no document takes much time or memory."""

import re
from collections import Counter
from typing import Any

import yaml

MAX_YAML_BYTES = 64 << 10
_MAX_DEPTH = 16
_MAX_INTEGER_LENGTH = 32

_SIZE_MESSAGE = f"the document exceeds {MAX_YAML_BYTES >> 10} KiB"
_DEPTH_MESSAGE = f"the nesting exceeds {_MAX_DEPTH} levels"
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")  # An escape sequence can produce them, but no path can hold them.
# PyYAML lets the errors of Python's conversions propagate, as for the date 2024-13-45 or for `!!bool x`.
_CONVERSION_ERRORS = (ValueError, LookupError, AttributeError, OverflowError, TypeError)


def parse_yaml(content: bytes) -> Any:
    """Return the value of the single document in `content`.

    Raises:
        yaml.YAMLError: The document is invalid, repeats a key or exceeds a limit.
    """
    if len(content) > MAX_YAML_BYTES:
        raise yaml.YAMLError(_SIZE_MESSAGE)
    try:
        return yaml.load(content, _BoundedLoader)
    except RecursionError as error:
        raise yaml.YAMLError(_DEPTH_MESSAGE) from error
    except _CONVERSION_ERRORS as error:  # From the scanner, as for an escape sequence beyond Unicode.
        raise yaml.YAMLError(str(error)) from error


class _BoundedLoader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, token_class: type) -> None:
        # The scanner's time for each token grows with the number of open brackets, so stop it early.
        if self.flow_level > _MAX_DEPTH:
            raise yaml.YAMLError(f"line {self.line + 1}: {_DEPTH_MESSAGE}")
        super().fetch_flow_collection_start(token_class)

    def construct_document(self, node: yaml.Node) -> Any:
        _validate_graph(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except _CONVERSION_ERRORS as error:
            raise _make_error(node, f"invalid {node.tag.rpartition(':')[2]} ({error})") from error


def _validate_graph(root: yaml.Node) -> None:
    """Visit a node once for each alias of it, so that the limits apply to the expanded document."""
    pending, expanded_size = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if depth > _MAX_DEPTH:
            raise _make_error(node, _DEPTH_MESSAGE)
        expanded_size += len(node.value)  # Characters of a scalar, or entries of a collection.
        if expanded_size > MAX_YAML_BYTES:
            raise yaml.YAMLError(f"{_SIZE_MESSAGE} once its aliases are expanded")
        if isinstance(node, yaml.MappingNode):
            _validate_keys(node)
            pending += [(child, depth + 1) for entry in node.value for child in entry]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif node.tag.endswith(":int") and len(node.value) > _MAX_INTEGER_LENGTH:
            raise _make_error(node, f"an integer exceeds {_MAX_INTEGER_LENGTH} digits")
        elif match := _INVALID_CHARACTER.search(node.value):
            raise _make_error(node, f"invalid character {match[0]!a}")


def _validate_keys(node: yaml.MappingNode) -> None:
    """Reject duplicate keys, of which PyYAML would silently keep the last."""
    key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
    for key, count in key_counts.items():
        if count > 1:
            raise yaml.YAMLError(f"the key {key!r} appears twice")


def _make_error(node: yaml.Node, reason: str) -> yaml.YAMLError:
    return yaml.YAMLError(f"line {node.start_mark.line + 1}: {reason}")
