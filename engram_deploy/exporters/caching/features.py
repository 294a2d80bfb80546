"""Following a token's features through the operators that only move or repeat them."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.caching.layouts import Layout
from engram_deploy.exporters.tracing.values import constant, operands, permutation

Layouts = Mapping[ir.Value, Layout]
_KEEP_ORDER = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")


def origins(
    value: ir.Value, features: np.ndarray, layouts: Layouts
) -> Iterator[tuple[ir.Value, np.ndarray]]:
    """`value` and each earlier one that holds these `features`, with their numbers there."""
    yield value, features
    while (node := value.producer()) and (sources := _sources(value, layouts)) is not None:
        value, features = operands(node)[0], sources.ravel()[features]
        yield value, features


def last_in_order(value: ir.Value, layouts: Layouts) -> ir.Value:
    """The last of the rearrangements of `value` that has the same features in the same order."""
    last, order = value, np.arange(layouts[value].features)
    features = order
    while len(readers := value.consumers()) == 1 and not value.is_graph_output():
        if (sources := _sources(value := readers[0].outputs[0], layouts)) is None:
            break
        if len(readers[0].outputs) > 1:
            break
        if np.array_equal(features := features[sources.ravel()], order):
            last = value
    return last


def _sources(value: ir.Value, layouts: Layouts) -> np.ndarray | None:
    """For each of its features, the one in its node's first input that it is a copy of."""
    node = value.producer()
    if node is None or value not in layouts or (x := operands(node)[0]) not in layouts:
        return None
    shape, numbers = layouts[value].one_token, np.arange(layouts[x].features)
    numbers = numbers.reshape(layouts[x].one_token)
    axis, others = node.attributes.get_int("axis", 0), operands(node)[1:]
    match node.op_type:
        case kind if kind in _KEEP_ORDER:
            return numbers
        case "Cast" if value.dtype == x.dtype:
            return numbers
        case "Transpose":
            return numbers.transpose(permutation(node))
        case "Expand":
            return np.broadcast_to(numbers, shape)
        case "Tile":
            return np.tile(numbers, np.floor_divide(shape, numbers.shape))
        case "Gather" if others[0].const_value is not None:
            return numbers.take(others[0].const_value.numpy(), axis)
        case "Split":
            start = sum(layouts[y].one_token[axis] for y in node.outputs[: value.index()])
            return numbers.take(np.arange(start, start + shape[axis]), axis)
        case "Slice" if len(others) == 4:
            bounds = [array.tolist() for y in others if (array := constant(y)) is not None]
            for start, end, along, step in zip(*bounds, strict=True) if len(bounds) == 4 else ():
                numbers = numbers.take(np.arange(numbers.shape[along])[start:end:step], along)
            return numbers if len(bounds) == 4 else None
    return None
