"""Finding a traced decoder's attention, and putting one placeholder node in the place of each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.caching.causal_masks import CausalMask
from engram_deploy.exporters.caching.features import last_in_order, origins
from engram_deploy.exporters.caching.layouts import Layout, Reshaper, T, shape_of
from engram_deploy.exporters.caching.refusals import refusal
from engram_deploy.exporters.caching.static_values import StaticValues, ancestors
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.attention import Heads, padded_size
from engram_deploy.exporters.tracing.rotary import rotations
from engram_deploy.exporters.tracing.scores import Scores, find_scores, weighs_tokens, weighted_sum
from engram_deploy.exporters.tracing.values import PLACEHOLDER_DOMAIN, operands

Angles = tuple[np.ndarray, np.ndarray]  # cosines and sines, `[context, head size / 2]`


@dataclass(frozen=True)
class TracedAttention:
    softmax: ir.Node
    scores: Scores
    product: ir.Node  # of the weights and the values
    inner: frozenset[ir.Node]  # all that lie between the two products, and the first of those

    @property
    def inputs(self) -> tuple[ir.Value, ir.Value, ir.Value]:
        return self.scores.queries, self.scores.keys, operands(self.product)[1]

    def layout(self, layouts: Mapping[ir.Value, Layout]) -> Layout:
        """Of its result. Raises unless each row attends to its own tokens."""
        parts = [layouts[x] for x in self.inputs if x in layouts]
        rows = {(x.axes[0] - len(x.shape), x.places[0]) for x in parts}
        lengths = [x.shape[axis] for x, axis in zip(parts, (-2, -1, -2), strict=False)]
        layout = parts[0].kept_in(shape_of(self.product.outputs[0]) or ())
        if layout and lengths == [T] * 3 and len(rows) == 1 and min(rows)[0] < -2:
            return layout
        raise refusal([self.softmax], "is attention over something else than the row's own tokens")


def find_attention(graph: Graph, by_token: set[ir.Value]) -> list[TracedAttention]:
    found = []
    for softmax in filter(weighs_tokens, graph.main):
        scores = find_scores(softmax)
        if scores is None or scores.queries not in by_token:
            continue
        if (product := weighted_sum(softmax.outputs[0], scores)) is None:
            continue
        if any(masking[0] in by_token for masking in scores.maskings):
            raise refusal([softmax], "is attention whose mask or bias depends on the ids' values")

        def is_outside(node: ir.Node, first: ir.Node = scores.product) -> bool:
            return node is first or node.outputs[0] not in by_token

        inner = frozenset([scores.product, *ancestors(operands(product)[:1], is_outside)])
        found.append(TracedAttention(softmax, scores, product, inner))
    return found


@dataclass(frozen=True)
class _Part:
    """Queries, keys or values: some blocks of `size` features, of the earliest value with them."""

    value: ir.Value
    blocks: np.ndarray  # [heads]
    size: int


class AttentionReplacer:
    def __init__(
        self,
        graph: Graph,
        layouts: dict[ir.Value, Layout],
        statics: StaticValues,
        reshaper: Reshaper,
    ) -> None:
        self._graph, self._layouts, self._statics, self._reshaper = (
            graph,
            layouts,
            statics,
            reshaper,
        )

    def replace(
        self, found: TracedAttention, mask: CausalMask, index: int
    ) -> tuple[Heads, Angles | None]:
        g, layouts, result = self._graph, self._layouts, found.product.outputs[0]
        leading = layouts[result].one_token[:-2]
        q, k, v = (self._part(x, leading) for x in found.inputs)
        (plain_q, angles), (plain_k, key_angles) = self._unrotated(q), self._unrotated(k)
        size = padded_size(max(q.size, v.size))
        if angles and key_angles and np.array_equal(angles, key_angles):
            q, k = plain_q, plain_k
            cos, sin = (np.pad(x, [(0, 0), (0, (size - q.size) // 2)]) for x in angles)
            angles = cos, sin
        else:
            angles = None
        count, group = len(q.blocks), math.gcd(_repeats(k.blocks), _repeats(v.blocks))
        k, v = (replace(part, blocks=part.blocks[::group]) for part in (k, v))
        scale, softcap = found.scores.scale * mask.scale, found.scores.softcap
        heads = Heads(
            count, count // group, size, scale, mask.window, softcap and softcap * mask.scale
        )
        if q.value is k.value is v.value and q.size == v.size == size:
            inputs = [self._taken(replace(q, blocks=np.concatenate([x.blocks for x in (q, k, v)])))]
        else:
            inputs = [self._padded(x, size, angles is not None and x is not v) for x in (q, k, v)]
        mixed = g.custom(f"{PLACEHOLDER_DOMAIN}.Attention", *inputs, index=index)
        layouts[mixed] = Layout.leading(count * size)
        if v.size != size:
            mixed = g.op.Slice(g.op.Reshape(mixed, [0, 0, -1, size]), [0], [v.size], [3])
            mixed = g.op.Reshape(mixed, [0, 0, -1])
        last = last_in_order(result, layouts)
        mixed = self._reshaper.laid_out(mixed, layouts[last])
        mixed.shape, layouts[mixed] = last.shape, layouts[last]
        last.replace_all_uses_with(mixed, replace_graph_outputs=True)
        return heads, angles

    def _part(self, value: ir.Value, leading: tuple[int, ...]) -> _Part:
        """Heads that the product broadcasts are repeated."""
        shape = self._layouts[value].one_token
        size = shape[-2] * shape[-1]
        blocks = np.arange(math.prod(shape[:-2])).reshape(shape[:-2])
        return self._earliest(_Part(value, np.broadcast_to(blocks, leading).ravel(), size))

    def _earliest(self, part: _Part) -> _Part:
        size, within = part.size, np.arange(part.size)
        for value, features in origins(
            part.value, part.blocks[:, None] * size + within, self._layouts
        ):
            blocks = features[:, 0] // size
            is_whole = np.array_equal(features, blocks[:, None] * size + within)
            if is_whole and self._layouts[value].features % size == 0:
                part = _Part(value, blocks, size)
        return part

    def _unrotated(self, part: _Part) -> tuple[_Part, Angles | None]:
        """The runtimes' own rotation turns the two halves of each head by the same angles."""
        half = part.size // 2
        for x, *tables in rotations(part.value):
            shapes = [
                [size for size in shape_of(table, batch=1) or () if size != 1] for table in tables
            ]
            is_static = not any(table in self._layouts for table in tables)
            if (
                is_static
                and shapes == [[T, part.size]] * 2
                and self._layouts[x].shape[-1] == part.size
            ):
                cos, sin = (self._statics.table(table).reshape(-1, part.size) for table in tables)
                if all(np.allclose(y[:, :half], y[:, half:], 0, 2e-7) for y in (cos, sin)):
                    return self._earliest(replace(part, value=x)), (cos[:, :half], sin[:, :half])
        return part, None

    def _taken(self, part: _Part) -> ir.Value:  # [B, T, heads * size]
        op, layout, (blocks, size) = (
            self._graph.op,
            self._layouts[part.value],
            (part.blocks, part.size),
        )
        x, first, count = (
            self._reshaper.tokens_first(part.value, layout),
            int(blocks[0]),
            len(blocks),
        )
        if not np.array_equal(blocks, first + np.arange(count)):
            x = op.Gather(op.Reshape(x, [0, 0, -1, size]), self._graph.constant(blocks), axis=2)
            return op.Reshape(x, [0, 0, -1])
        if count * size == layout.features:
            return x
        return op.Slice(x, [first * size], [(first + count) * size], [2])

    def _padded(self, part: _Part, size: int, by_halves: bool) -> ir.Value:
        g, x, pieces = self._graph, self._taken(part), 2 if by_halves else 1
        if part.size == size:
            return x
        x = g.op.Reshape(x, [0, 0, -1, part.size // pieces])
        with g.precision("full"):  # so that no runtime needs a Pad kernel for bf16
            x = g.op.Pad(x, [0] * 7 + [(size - part.size) // pieces])
        return g.op.Reshape(x, [0, 0, -1])


def _repeats(blocks: np.ndarray) -> int:
    """The largest number of neighbouring heads that always share a block."""
    return math.gcd(len(blocks), *(np.flatnonzero(np.diff(blocks)) + 1).tolist())
