"""Reading a traced graph: constants, producers and symbolic shapes."""

import numpy as np
import onnx_ir as ir

BATCH, LENGTH = "batch", "length"  # the trace's symbols are renamed to these
PLACEHOLDER_DOMAIN = "engram_deploy.placeholder"
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Reciprocal", "Sqrt", "Clip"),
    *("Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Softplus", "Relu", "Gelu", "Swish"),
    *("And", "Or", "Not", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where"),
    *("Cast", "Identity"),
}
_SMALL = 64  # larger constants are weights, which are not read to match a pattern

Size = int | str | None  # None if unknown


def sizes(value: ir.Value | None) -> tuple[Size, ...]:
    """Empty for a scalar, and `(None,)` where not even the rank is known."""
    if value is None or value.shape is None:
        return (None,)
    return tuple(size if isinstance(size, int) else size.value for size in value.shape)


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def only_reader(value: ir.Value, op_type: str) -> ir.Node | None:
    readers = value.consumers()
    is_alone = len(value.uses()) == 1 and not value.is_graph_output()
    return readers[0] if is_alone and readers[0].op_type == op_type else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = value.const_value if value is not None else None
    return tensor.numpy() if tensor is not None and tensor.size <= _SMALL else None


def scalar(value: ir.Value | None) -> float | None:
    """The one number that `value` holds at every place, whatever its shape."""
    if node := made_by(value, "Expand"):
        return scalar(node.inputs[0])
    if node := made_by(value, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return 0.0 if fill is None else float(fill.numpy().item())
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def with_scalar(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The two operands of a commutative operator, if one of them is a number."""
    for other, fixed in node.inputs, node.inputs[::-1]:
        if other is not None and (number := scalar(fixed)) is not None:
            return other, number
    return None


def hiding(node: ir.Node | None, at_most: float) -> tuple[ir.Value, bool, float, ir.Value] | None:
    """`condition, shown, fill, x`, for a Where that keeps `x` only where `condition == shown`."""
    if node is not None and node.op_type == "Where":
        condition, if_true, if_false = operands(node)
        for shown, kept, other in (True, if_true, if_false), (False, if_false, if_true):
            if (fill := scalar(other)) is not None and fill <= at_most:
                return condition, shown, fill, kept
    return None


def axes_of(node: ir.Node, slot: int, rank: int) -> list[int] | None:
    """The axes that an operator takes as an input, counted from the first."""
    axes = constant(node.inputs[slot]) if len(node.inputs) > slot else None
    return None if axes is None else [int(axis) % rank for axis in axes.ravel()]


def permutation(node: ir.Node) -> list[int]:
    rank = len(sizes(node.inputs[0]))
    return list(node.attributes.get_ints("perm") or range(rank)[::-1])
