"""Giving a trace's norms and activations the operators that a written graph has for them."""

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.lowering.operators import StandardOperators
from engram_deploy.exporters.tracing.values import (
    axes_of,
    made_by,
    only_reader,
    operands,
    scalar,
    sizes,
    with_scalar,
)


def fuse_operators(ops: StandardOperators) -> None:
    """Run it after the matrices have their roles."""
    g = ops.graph
    for node in list(g.main):
        if node.graph is None or node.op_type not in ("Mul", "Div", "MatMul"):
            continue
        first, second = operands(node)
        if node.op_type == "MatMul":
            flip = made_by(second, "Transpose")
            if flip and getattr(operands(flip)[0].const_value, "role", None) == "head":
                with g.replacing(node) as result:
                    result.append(ops.head(first, operands(flip)[0]))
        elif found := _rms_normalized(node):
            _fuse_norm(ops, node, *found)
        elif node.op_type == "Mul":
            for x, gate in (first, second), (second, first):
                if (sigmoid := made_by(gate, "Sigmoid")) and sigmoid.inputs[0] is x:
                    with g.replacing(node) as result:
                        result.append(ops.silu(x))
    g.tidy()


def _rms_normalized(node: ir.Node) -> tuple[ir.Value, float] | None:
    """`x` and `eps`, if the node gives `x / sqrt(mean(x * x) + eps)` over the last axis."""
    parts = operands(node)
    for x, factor in [parts] if node.op_type == "Div" else [parts, parts[::-1]]:
        root = factor if node.op_type == "Div" else _input_of(factor, "Reciprocal")
        total = made_by(_input_of(root, "Sqrt"), "Add")
        if not (total and (terms := with_scalar(total)) and terms[1] > 0):
            continue
        mean, shape = made_by(terms[0], "ReduceMean"), sizes(x)
        is_last = mean and axes_of(mean, 1, len(shape)) == [len(shape) - 1]
        if (
            mean
            and is_last
            and sizes(terms[0]) == (*shape[:-1], 1)
            and _squares(operands(mean)[0], x)
        ):
            return x, terms[1]
    return None


def _input_of(value: ir.Value | None, op_type: str) -> ir.Value | None:
    return node.inputs[0] if (node := made_by(value, op_type)) else None


def _squares(value: ir.Value, x: ir.Value) -> bool:
    node = made_by(value, "Pow", "Mul")
    if node is None or node.inputs[0] is not x:
        return False
    return scalar(node.inputs[1]) == 2 if node.op_type == "Pow" else node.inputs[1] is x


def _fuse_norm(ops: StandardOperators, node: ir.Node, x: ir.Value, eps: float) -> None:
    g, width, scale = ops.graph, sizes(x)[-1:], None
    if scaling := only_reader(node.outputs[0], "Mul"):
        scale = next(
            (y for y in operands(scaling) if y.is_initializer() and sizes(y) == width), None
        )
    if scaling and scale is not None:
        node = scaling
    else:
        scale = g.constant(np.ones(int(width[0] or 0)), np.float32)
    total = made_by(x, "Add")
    is_residual = total and len(sizes(x)) == 3 and all(sizes(y) == sizes(x) for y in total.inputs)
    if total and is_residual and not any(y.is_initializer() for y in operands(total)):
        h, delta = operands(total)
        with g.replacing(total) as result:
            summed, normed = ops.add_norm(h, delta, scale, eps)
            result.append(summed)
        with g.replacing(node) as result:
            result.append(normed)
    else:
        with g.replacing(node) as result:
            result.append(ops.norm(x, scale, eps))
