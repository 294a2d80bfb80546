"""Finding rotary position embeddings, which a trace spells out in seven operators."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import (
    ELEMENTWISE,
    LENGTH,
    axes_of,
    constant,
    made_by,
    operands,
    scalar,
    sizes,
    with_scalar,
)


def find_rotation(value: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """One of its `rotations` that the fused operator can do."""
    return next(
        (found for found in rotations(value) if all(map(_repeats_its_half, found[1:]))), None
    )


def rotations(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
    """`x`, `cos` and `sin`, if `value` is `x * cos + concat(-second half, first half) * sin`."""
    total = made_by(value, "Add")
    products = [made_by(term, "Mul") for term in total.inputs] if total else [None]
    if None in products:
        return
    plain, turned = (operands(node) for node in products if node)
    for own, other in (plain, turned), (turned, plain):
        for x, cos in own, own[::-1]:
            for swapped, sin in other, other[::-1]:
                if sizes(x) == sizes(value) and _swaps_halves(swapped, x):
                    yield x, cos, sin


def at_all_positions(graph: Graph, value: ir.Value, count: int) -> ir.Value | None:
    """`value` for a row of `count` tokens, if each token's entries follow from its position."""
    if value.const_value is not None:
        return value
    if [size for size in sizes(value) if not isinstance(size, int)] != [LENGTH]:
        return None
    if node := made_by(value, "Range"):
        start, _, step = node.inputs
        is_plain = (scalar(start), scalar(step), value.dtype) == (0, 1, ir.DataType.INT64)
        return graph.op.Range(0, count, 1) if is_plain else None
    if node := made_by(value, *ELEMENTWISE, "Unsqueeze", "Transpose", "Concat", "MatMul"):
        inputs = [at_all_positions(graph, x, count) for x in operands(node)]
        return (
            None if None in inputs else getattr(graph.op, node.op_type)(*inputs, **node.attributes)
        )
    return None


def _swaps_halves(value: ir.Value, x: ir.Value) -> bool:
    if (joined := _joined_last(value)) and (negated := made_by(joined[0], "Neg")):
        return (_half(negated.inputs[0], x), _half(joined[1], x)) == (1, 0)
    return False


def _joined_last(value: ir.Value) -> list[ir.Value] | None:
    """The two parts that were joined along the last axis."""
    node = made_by(value, "Concat")
    if node and len(node.inputs) == 2:
        is_last = node.attributes.get_int("axis") in (-1, len(sizes(value)) - 1)
        return operands(node) if is_last else None
    return None


def _half(part: ir.Value | None, x: ir.Value) -> int | None:
    """Which half of the last axis of `x` it is."""
    node, (*leading, width) = made_by(part, "Slice", "Split"), sizes(x)
    if not (node and part and node.inputs[0] is x and isinstance(width, int)):
        return None
    if width % 2 or sizes(part) != (*leading, width // 2):
        return None
    if node.op_type == "Split":
        return part.index() if len(node.outputs) == 2 else None
    steps = constant(node.inputs[4]) if len(node.inputs) > 4 else np.ones(1)
    if axes_of(node, 3, len(leading) + 1) != [len(leading)] or steps is None or steps.item() != 1:
        return None
    start = scalar(node.inputs[1])
    return 0 if start == 0 else 1 if start in (width // 2, -width // 2) else None


def _repeats_its_half(value: ir.Value) -> bool:
    """The fused operator takes one angle for each pair of channels."""
    if joined := _joined_last(value):
        return joined[0] is joined[1]
    if value.const_value is not None:  # a table that the module keeps
        array = value.const_value.numpy()
        first, second = np.array_split(np.atleast_1d(array), 2, axis=-1)
        return np.array_equal(first, second)
    if (node := made_by(value, "Mul")) and (scaled := with_scalar(node)):
        return _repeats_its_half(scaled[0])
    node = made_by(value, "Cos", "Sin", "Cast", "Unsqueeze", "Reshape", "Slice", "Gather")
    if node is None or sizes(x := operands(node)[0])[-1:] != sizes(value)[-1:]:
        return False
    last = len(sizes(x)) - 1
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) % (last + 1) == last:
        return False
    if node.op_type == "Slice" and last in (axes_of(node, 3, last + 1) or [last]):
        return False
    return _repeats_its_half(x)
