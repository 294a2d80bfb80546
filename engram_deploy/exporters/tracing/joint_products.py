"""Parting a product whose result is only ever cut into pieces, such as queries, keys and values.

On a CPU that saves copying the pieces, and lets each be computed at its own positions.
"""

import math
from itertools import accumulate

import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.values import axes_of, only_reader, operands, scalar, sizes


def part_joint_products(graph: Graph, most: float = math.inf) -> None:
    """Into at `most` that many. ONNX Runtime cuts each matrix once, as it loads the graph."""
    for node in [node for node in graph.main if node.op_type == "MatMul"]:
        x, weight = operands(node)
        if not (weight.is_initializer() and len(sizes(weight)) == 2):
            continue
        value, bias, leading = node.outputs[0], None, sizes(node.outputs[0])[:-1]
        if (added := only_reader(value, "Add")) and (term := operands(added)[1]).is_initializer():
            value, bias = (
                (added.outputs[0], term) if sizes(term) == sizes(value)[-1:] else (value, None)
            )
        if (view := only_reader(value, "Reshape")) and sizes(view.outputs[0])[
            : len(leading)
        ] == leading:
            value = view.outputs[0]
        axis, readers = len(leading), value.consumers()
        tail = [size for size in sizes(value)[axis:] if isinstance(size, int)]
        starts = [_starts(reader, value, axis) for reader in readers]
        if (
            not leading
            or value.is_graph_output()
            or (*leading, *tail) != sizes(value)
            or None in starts
            or sum(len(reader.outputs) for reader in readers) > most
        ):
            continue
        for reader, own in zip(readers, starts, strict=True):
            with graph.replacing(reader) as results:
                for start, piece in zip(own or (), reader.outputs, strict=True):
                    shape = [size for size in sizes(piece)[axis:] if isinstance(size, int)]
                    first, width = start * math.prod(tail[1:]), math.prod(shape)
                    results.append(_piece(graph, x, weight, bias, first, width, shape))


def split_joint_products(graph: Graph) -> None:
    """On CUDA, one Split takes the place of the Slices that cut a product into equal pieces."""
    for node in [node for node in graph.main if node.op_type == "Reshape"]:
        whole, value = operands(node)[0], node.outputs[0]
        readers = value.consumers()
        *leading, width = sizes(whole) or [None]  # a scalar has no axis to cut
        axis = len(leading)
        if sizes(value)[:axis] != tuple(leading) or sizes(value)[axis:][:1] != (len(readers),):
            continue
        starts = [_starts(reader, value, axis) or [] for reader in readers]
        are_single = all(sizes(reader.outputs[0])[axis:][:1] == (1,) for reader in readers)
        if (
            isinstance(width, int)
            and are_single
            and sorted(starts) == [[i] for i in range(len(starts))]
        ):
            pieces = graph.split(whole, [width // len(readers)] * len(readers), axis)
            for reader, (start,) in zip(readers, starts, strict=True):
                pieces[start].shape = ir.Shape([*leading, width // len(readers)])
                with graph.replacing(reader) as result:
                    shape = [0] * axis + list(sizes(reader.outputs[0])[axis:])
                    result.append(graph.op.Reshape(pieces[start], shape))


def _piece(
    graph: Graph,
    x: ir.Value,
    weight: ir.Value,
    bias: ir.Value | None,
    first: int,
    width: int,
    shape: list[int],
) -> ir.Value:
    def columns(value: ir.Value) -> ir.Value:
        part = graph.op.Slice(value, [first], [first + width], [-1])
        part.shape = ir.Shape([*sizes(value)[:-1], width])
        return part

    result = graph.op.MatMul(x, columns(weight))
    result.shape = flat = ir.Shape([*sizes(x)[:-1], width])
    if bias is not None:
        result = graph.op.Add(result, columns(bias))
        result.shape = flat
    return graph.op.Reshape(result, [0] * (len(flat) - 1) + shape)


def _starts(node: ir.Node, value: ir.Value, axis: int) -> list[int] | None:
    """Where along `axis` each of the node's outputs starts, if it does nothing but cut there."""
    shape = sizes(value)
    widths = [sizes(x)[axis] if len(sizes(x)) == len(shape) else None for x in node.outputs]
    known = [width for width in widths if isinstance(width, int) and width]
    if node.inputs[0] is not value or len(known) < len(widths):
        return None
    if node.op_type == "Split" and node.attributes.get_int("axis", 0) % len(shape) == axis:
        return list(accumulate(known[:-1], initial=0))
    if node.op_type == "Slice" and axes_of(node, 3, len(shape)) == [axis]:
        start, step = scalar(node.inputs[1]), scalar(node.inputs[4]) if node.inputs[4:] else 1
        return [int(start)] if start is not None and start >= 0 and step == 1 else None
    return None
