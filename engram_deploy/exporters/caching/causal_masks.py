"""Classifying a decoder's attention mask as causal, with or without a window.

A mask is evaluated for some queries at a time, so that it never takes the square of the context.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.caching.layouts import Reshaper, T, axes_with, shape_of
from engram_deploy.exporters.caching.refusals import refusal
from engram_deploy.exporters.caching.static_values import StaticValues
from engram_deploy.exporters.caching.token_wise import BROADCASTING, is_whole_slice
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.tracing.masks import HIDES
from engram_deploy.exporters.tracing.scores import Masking
from engram_deploy.exporters.tracing.values import operands, permutation

_AT_ONCE = 1 << 21  # entries of a mask
_CHECKED = 1 << 22  # for each length: every query up to 2,048, and then a sample
_FEWEST_QUERIES = 32
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}


class CausalMask(NamedTuple):
    window: int | None  # how many keys a query sees, if not all up to its own
    scale: float  # by which the steps that mask the scores also multiply them


class CausalMasks:
    def __init__(self, graph: Graph, statics: StaticValues, reshaper: Reshaper) -> None:
        self._graph, self._statics, self._reshaper = graph, statics, reshaper
        self._known: dict[tuple[Masking, ...], CausalMask] = {}
        self._at_queries = cache(self._at_queries_once)

    def classify(self, softmax: ir.Node, maskings: tuple[Masking, ...]) -> CausalMask:
        """Raises ExportError for any other mask."""
        if not maskings:
            raise refusal([softmax], "is attention with no mask, so it is not causal")
        if maskings not in self._known:
            self._known[maskings] = self._classify(softmax, maskings)
        return self._known[maskings]

    def _classify(self, softmax: ir.Node, maskings: tuple[Masking, ...]) -> CausalMask:
        statics, context = self._statics, self._statics.context
        scales: set[float] = set()
        evaluate = statics.evaluator([self._at_queries(masking[0], -2) for masking in maskings])

        def visible(batch: int, length: int, queries: np.ndarray) -> np.ndarray:
            arrays = evaluate(batch, length, queries)
            if short := [x.shape[-1] for x in arrays if x.shape[-1:] not in ((), (1,), (length,))]:
                raise statics.too_long(length, f"it has a mask for {short[0]:,}")
            factor, bias = _applied(maskings, arrays, (len(queries), length))
            seen = bias == 0
            if not np.all(seen | (bias <= HIDES)):
                raise refusal([softmax], "is attention with a bias on its scores, such as ALiBi")
            if (kept := np.broadcast_to(factor, seen.shape)[seen] if factor.ndim else factor).size:
                scales.update((float(kept.min()), float(kept.max())))
            if len(scales) > 1 or min(scales, default=1) <= 0:
                raise refusal(
                    [softmax],
                    "is attention whose scale depends on the length, the position or the head",
                )
            return seen

        window = int(visible(1, context, np.array([context - 1])).sum(-1).max())
        for batch, length in [*statics.probes, (1, context)]:
            for queries in _query_groups(length, window):
                distances, seen = (
                    queries[:, None] - np.arange(length),
                    visible(batch, length, queries),
                )
                if np.any(seen & (distances < 0)):
                    raise refusal(
                        [softmax], "is attention that sees later tokens, so it is not causal"
                    )
                if not window or np.any(seen != (distances >= 0) & (distances < window)):
                    raise refusal(
                        [softmax], "is attention whose mask is more than one sliding window"
                    )
        return CausalMask(window if window < context else None, min(scales))

    def _at_queries_once(self, value: ir.Value, axis: int) -> ir.Value:
        """`value` at the asked queries of its `axis`, which counts from the end."""
        g, shape, node = self._graph, shape_of(value), value.producer()
        if value.shape is not None and (len(value.shape) < -axis or value.shape[axis] == 1):
            return value
        if node is None or shape is None or len(axes_with(T, shape)) < 2:
            return self._cut(value, axis)
        x, kind = operands(node)[0], node.op_type
        if kind in BROADCASTING:
            parts = [part and self._at_queries(part, axis) for part in node.inputs]
            return getattr(g.op, kind)(*parts, **node.attributes)
        if kind == "Transpose":
            order = permutation(node)
            return g.op.Transpose(self._at_queries(x, order[axis] - len(order)), perm=order)
        if is_whole_slice(node):
            return self._at_queries(x, axis)
        if kind == "Trilu" and axis >= -2:
            return self._triangle(node, axis)
        parts = [self._reshaper.size(size) for size in shape]
        parts[axis] = g.size(self._statics.queries, 0)
        target = g.op.Concat(*parts, axis=0)
        if kind == "ConstantOfShape":
            return g.op.ConstantOfShape(target, **node.attributes)
        if kind == "Expand":
            return g.op.Expand(self._at_queries(x, axis), target)
        if (
            kind in ("Reshape", "Unsqueeze", "Squeeze")
            and (shape_of(x) or ())[axis:] == shape[axis:]
        ):
            return g.op.Reshape(self._at_queries(x, axis), target)
        return self._cut(value, axis)  # as of a mask that it stores

    def _cut(self, value: ir.Value, axis: int) -> ir.Value:
        """The axis may turn out to have one entry, which then holds for every query."""
        op = self._graph.op
        last = op.Sub(op.Gather(op.Shape(value), axis), 1)
        return op.Gather(value, op.Min(self._statics.queries, last), axis=axis)

    def _triangle(self, node: ir.Node, axis: int) -> ir.Value:
        op, (x, *diagonal) = self._graph.op, operands(node)
        both = self._statics.queries, self._graph.arange(self._reshaper.size(T))
        rows, columns = both if axis == -2 else both[::-1]
        above = op.Sub(columns, op.Unsqueeze(rows, [1]))
        compare = op.GreaterOrEqual if node.attributes.get_int("upper", 1) else op.LessOrEqual
        kept, x = compare(above, diagonal[0] if diagonal else 0), self._at_queries(x, axis)
        dtype = node.outputs[0].dtype
        return op.Cast(op.Where(kept, op.Cast(x, to=ir.DataType.FLOAT), 0.0), to=dtype)


def _applied(
    maskings: tuple[Masking, ...], arrays: list[np.ndarray], shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Together, these steps turn a score into `factor * score + bias`, unless they hide it."""
    factor, bias = np.ones((), np.float32), np.zeros(shape, np.float32)
    with np.errstate(all="ignore"):  # two masks may add up to minus infinity
        for masking, array in zip(maskings, arrays, strict=True):
            if len(masking) == 3:
                bias = np.where(array == masking[1], bias, masking[2])
                continue
            bias = _ARITHMETIC[masking[1]](bias, array)
            if masking[1] in ("Mul", "Div"):
                factor = _ARITHMETIC[masking[1]](factor, array)
    return factor, bias


def _query_groups(length: int, window: int) -> Iterator[np.ndarray]:
    """Every query of a short row. Of a long one: its ends, the window's edge, and a sample."""
    queries = np.arange(length)
    if length**2 > _CHECKED:
        drawn = np.random.default_rng(0).integers(
            length, size=max(_FEWEST_QUERIES, _CHECKED // length)
        )
        edges = np.add.outer([0, window, length], np.arange(-2, 3)).clip(0, length - 1)
        queries = np.union1d(drawn, edges)
    size = max(1, _AT_ONCE // length)
    return (queries[start : start + size] for start in range(0, len(queries), size))
