"""Proving that an operator acts on each token alone, so that it needs no cache.

Only the operators listed here can pass. Each must keep the axes of rows and tokens whole, and must
not work along them.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from engram_deploy.errors import ExportError
from engram_deploy.exporters.caching.layouts import Layout, T, axes_with, shape_of
from engram_deploy.exporters.caching.refusals import refusal
from engram_deploy.exporters.tracing.values import (
    ELEMENTWISE,
    PLACEHOLDER_DOMAIN,
    axes_of,
    constant,
    operands,
    scalar,
    sizes,
)

BROADCASTING = ELEMENTWISE | {
    *("Sign", "Floor", "Ceil", "Round", "Mod", "Xor", "IsNaN", "IsInf", "Sum", "Mean"),
    *("Elu", "Selu", "Celu", "LeakyRelu", "PRelu", "Mish", "Softsign", "HardSigmoid", "HardSwish"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "Tan", "Atan", "Sinh", "Cosh"),
}
# These cannot act across the tokens without changing the size of their axis.
_SHOWN_BY_SHAPE = {
    *("Transpose", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "Concat", "MatMul"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
    *("ReduceSumSquare", "ReduceLogSumExp", "ArgMax", "ArgMin"),
}
_ALONG_ONE_AXIS = {"Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "TopK": -1}
_ALONG_ONE_AXIS |= {"Gather": 0, "GatherElements": 0, "ScatterElements": 0}
_REARRANGING = {"Pad", "Concat", "Slice", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Expand"}
_LOOK_AHEAD = 8


def result_layouts(node: ir.Node, layouts: Mapping[ir.Value, Layout]) -> dict[ir.Value, Layout]:
    """`layouts` has each of its inputs that depends on the ids. Raises unless it is token-wise."""
    given = {slot: layouts[x] for slot, x in enumerate(node.inputs) if x and x in layouts}
    first, results = next(iter(given.values())), {}
    for value in node.outputs:
        layout, shape = None, shape_of(value)
        if shape is None or 0 in shape:
            pass
        elif node.op_type in ("Reshape", "Flatten") and list(given) == [0]:
            layout = first.reshaped(shape)
        elif _keeps_tokens_apart(node, given):
            layout = first.kept_in(shape)
        if layout is None:
            raise mixing(node)
        results[value] = layout
    return results


def mixing(node: ir.Node) -> ExportError:
    """Padding or shifting only prepares the mixing, so the operator after it is named as well."""
    if node.op_type == "MatMul" and len(axes_with(T, shape_of(node.outputs[0]) or ())) > 1:
        return refusal(
            [node],
            "mixes positions, in a form that is not attention's product, scale, mask, softmax and "
            "product",
        )
    chain = [node]
    while chain[-1].op_type in _REARRANGING and len(chain) < _LOOK_AHEAD:
        readers = [x for x in chain[-1].successors() if x.op_type != "Shape"]
        if not readers:
            break
        chain.append(readers[0])
    named = [node] if chain[-1].op_type in _REARRANGING else [node, chain[-1]]
    return refusal(
        named,
        "mixes positions, or cannot be shown not to. Only causal attention and Engram layers may",
    )


def is_whole_slice(node: ir.Node) -> bool:
    """As `x[:, :T]` is."""
    if node.op_type != "Slice" or shape_of(node.outputs[0]) != shape_of(operands(node)[0]):
        return False
    steps = constant(node.inputs[4]) if node.inputs[4:] else None
    return shape_of(node.outputs[0]) is not None and (
        not node.inputs[4:] or (steps is not None and bool((steps == 1).all()))
    )


def _keeps_tokens_apart(node: ir.Node, given: dict[int, Layout]) -> bool:
    if len({layout.places for layout in given.values()}) > 1:
        return False
    if node.domain == PLACEHOLDER_DOMAIN:
        return all(layout.is_leading for layout in given.values())
    if node.domain != "":
        return False
    if node.op_type in BROADCASTING | _SHOWN_BY_SHAPE:
        return True
    if node.op_type == "Gather" and list(given) == [1]:  # an embedding
        return True
    if node.op_type == "Einsum":
        terms = node.attributes.get_string("equation", "").partition("->")[0].split(",")
        letters = {
            tuple(_letter(terms[s], a, len(x.shape)) for a in x.axes) for s, x in given.items()
        }
        return len(letters) == 1
    if node.op_type not in ("GatherElements", "ScatterElements") and (0 not in given or 1 in given):
        return False
    first = next(iter(given.values()))
    worked = _worked_axes(node, len(first.shape))
    return worked is not None and not set(worked) & set(first.axes)


def _letter(term: str, axis: int, rank: int) -> str | int:
    """An axis under the ellipsis goes by its distance from the end of that."""
    before, _, after = term.strip().partition("...")
    if axis < len(before):
        return before[axis]
    return after[axis - rank] if axis >= rank - len(after) else rank - len(after) - axis


def _worked_axes(node: ir.Node, rank: int) -> Iterable[int] | None:
    """None for an operator that is not known."""
    match node.op_type:
        case kind if kind in _ALONG_ONE_AXIS:
            return [node.attributes.get_int("axis", _ALONG_ONE_AXIS[kind]) % rank]
        case "LayerNormalization" | "RMSNormalization":
            return range(node.attributes.get_int("axis", -1) % rank, rank)
        case "BatchNormalization" if not node.attributes.get_int("training_mode", 0):
            return [1]
        case "Conv" if set(sizes(node.inputs[1])[2:]) == {1} and not any(
            node.attributes.get_ints("pads", ())
        ):
            return [1]
        case "Slice":
            return [] if is_whole_slice(node) else axes_of(node, 3, rank)
        case "CumSum" if (axis := scalar(node.inputs[1])) is not None:
            return [int(axis) % rank]
        case "GatherND" | "ScatterND" if isinstance(count := sizes(node.inputs[1])[-1], int):
            return range(count + node.attributes.get_int("batch_dims", 0))
        case "Pad" if (pads := constant(node.inputs[1])) is not None:
            axes = axes_of(node, 3, rank) if node.inputs[3:] else list(range(rank))
            return axes and [axes[i] for i in np.flatnonzero(pads.reshape(2, -1).any(0))]
    return None
