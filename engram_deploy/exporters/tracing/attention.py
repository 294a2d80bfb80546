"""Finding attention in a trace, and putting one placeholder node in the place of each."""

import math
from functools import cache, reduce

import onnx_ir as ir

from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.lowering.encoder_attention import Pattern
from engram_deploy.exporters.tracing.masks import ABSORBS, Mask, MaskReader, UnknownMask
from engram_deploy.exporters.tracing.rotary import at_all_positions, find_rotation
from engram_deploy.exporters.tracing.scores import Masking, find_scores, weighs_tokens, weighted_sum
from engram_deploy.exporters.tracing.values import (
    BATCH,
    LENGTH,
    PLACEHOLDER_DOMAIN,
    Size,
    made_by,
    operands,
    permutation,
    sizes,
)

PATTERN = "pattern"  # in a placeholder's `meta`
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


def recognize_attention(graph: Graph, tabulated: int | None = None) -> int:
    """Returns how many attention layers keep their plain form, with a full matrix of scores.

    Rotary angles that depend on the position alone are listed for `tabulated` positions.
    """
    recognizer = _Recognizer(graph, tabulated)
    for node in [node for node in graph.main if weighs_tokens(node)]:
        recognizer.replace(node)
    graph.tidy()
    return sum(map(weighs_tokens, graph.main))


class _Recognizer:
    def __init__(self, graph: Graph, tabulated: int | None) -> None:
        self.graph, self.op, self._tabulated = graph, graph.op, tabulated
        # Layers share their masks and their angles.
        self._read_mask, self._angles = cache(self._read_mask_once), cache(self._angles_once)
        self._listed, self._places = cache(self._listed_once), cache(self._places_once)

    def replace(self, softmax: ir.Node) -> None:
        if (scores := find_scores(softmax)) is None or scores.softcap or scores.is_reshaped:
            return
        if (product := weighted_sum(softmax.outputs[0], scores)) is None:
            return
        values = operands(product)[1]
        q, k, v = map(sizes, (scores.queries, scores.keys, values))
        if not len(q) == len(k) == len(v) == 4 or not q[:2] == k[:2] == v[:2] or None in (*q, *v):
            return
        if not all(isinstance(size, int) for size in (q[1], q[3], v[3])):
            return
        try:
            mask, inputs = self._read_mask(scores.maskings)
            pattern = _pattern(mask, scores.scale, q, v)
        except UnknownMask:
            return
        with self.graph.replacing(product) as result:
            parts = scores.queries, self._transposed(scores.keys, [0, 1, 3, 2]), values
            flat = map(self._tokens_first, parts)
            mixed = self.graph.custom(f"{PLACEHOLDER_DOMAIN}.Attention", *flat, *inputs)
            mixed.shape = ir.Shape([q[0], q[2], pattern.heads * pattern.value_size])
            mixed.producer().meta[PATTERN] = pattern
            by_head = self._reshaped(mixed, pattern.heads, pattern.value_size)
            result.append(self._transposed(by_head, _SWAP_HEADS_AND_TOKENS))

    def _read_mask_once(self, maskings: tuple[Masking, ...]) -> tuple[Mask, list[ir.Value | None]]:
        """With the keys' bias and the queries' marks, each `[B or 1, T]` or None."""
        reader = MaskReader(self.graph)
        for index, masking in enumerate(maskings):
            if len(masking) == 2:
                if masking[1] != "Add":
                    raise UnknownMask
                reader.mask.sums += index > 0
                reader.add(masking[0])
            else:  # it replaces the score, and so absorbs it whatever its size
                reader.hide(*masking[:2], min(masking[2], ABSORBS))
        mask = reader.mask
        parts = (self.op.Add, mask.key_biases), (self.op.And, mask.queries)
        return mask, [reduce(join, terms) if terms else None for join, terms in parts]

    def _tokens_first(self, x: ir.Value) -> ir.Value:
        """`[B, heads, T, size]` as `[B, T, heads * size]`, the layout that it was made in."""
        batch, heads, length, size = sizes(x)
        assert isinstance(heads, int) and isinstance(size, int)
        if batch == BATCH and (rotation := find_rotation(x)):
            inner, *tables = rotation
            if all(
                sizes(t)[-2:] == (length, size) and sizes(t)[-3:-2] in ((), (1,)) for t in tables
            ):
                flat = self._tokens_first(inner)
                listed = [self._listed(table) for table in tables]
                angles = map(self._angles, tables) if None in listed else [*listed, self._places()]
                rotated = self.op.RotaryEmbedding(flat, *angles, num_heads=heads)
                rotated.shape = flat.shape
                return rotated
        return self._reshaped(self._transposed(x, _SWAP_HEADS_AND_TOKENS), heads * size)

    def _angles_once(self, table: ir.Value) -> ir.Value:
        """`[B or 1, 1, T, size]` cosines or sines as `[B, T, size / 2]`."""
        op, (*_, length, size) = self.op, sizes(table)
        assert isinstance(size, int)
        rows = self.graph.size(self.graph.main.inputs[0], 0)
        half = op.Slice(table, [0], [size // 2], [-1])
        half = self.graph.reshape(half, [-1], op.Shape(table, start=-2, end=-1), [size // 2])
        angles = op.Expand(half, op.Concat(rows, [1, 1], axis=0))
        angles.shape = ir.Shape([BATCH, length, size // 2])
        return angles

    def _listed_once(self, table: ir.Value) -> ir.Value | None:
        """Cosines or sines as `[positions, size / 2]`, which ONNX Runtime works out at load."""
        if not (
            self._tabulated and (every := at_all_positions(self.graph, table, self._tabulated))
        ):
            return None
        size = int(sizes(table)[-1] or 0)
        listed = self.op.Reshape(self.op.Slice(every, [0], [size // 2], [-1]), [-1, size // 2])
        listed.shape = ir.Shape([self._tabulated, size // 2])
        return listed

    def _places_once(self) -> ir.Value:
        g, ids = self.graph, self.graph.main.inputs[0]
        places = self.op.Expand(g.arange(g.size(ids, 1)), self.op.Shape(ids))
        places.shape = ir.Shape([BATCH, LENGTH])
        return places

    def _transposed(self, x: ir.Value, order: list[int]) -> ir.Value:
        if node := made_by(x, "Transpose"):
            earlier = permutation(node)
            x, order = operands(node)[0], [earlier[axis] for axis in order]
        if order == sorted(order):
            return x
        result = self.op.Transpose(x, perm=order)
        result.shape = ir.Shape([sizes(x)[axis] for axis in order])
        return result

    def _reshaped(self, x: ir.Value, *last: int) -> ir.Value:
        result = self.op.Reshape(x, [0, 0, *last])
        result.shape = ir.Shape([*sizes(x)[:2], *last])
        return result


def _pattern(mask: Mask, scale: float, q: tuple[Size, ...], v: tuple[Size, ...]) -> Pattern:
    windowed = (mask.left, mask.right) != (math.inf, math.inf)
    attends_to_itself = q[0] == BATCH and q[2] == v[2]
    if windowed and not (
        attends_to_itself and 0 <= mask.left < math.inf and 0 <= mask.right < math.inf
    ):
        raise UnknownMask
    # A query whose every score is minus infinity gives zeros, where it does not give NaN.
    averages = -math.inf not in mask.fills
    if not averages and max(mask.fills) > -math.inf and (mask.key_biases or mask.queries):
        raise UnknownMask
    is_uneven = mask.sums or max(mask.fills, default=ABSORBS) > ABSORBS
    if averages and is_uneven and (mask.queries or (windowed and mask.key_biases)):
        raise UnknownMask  # such a query would prefer some hidden keys to others
    heads, key_size, value_size = (int(size or 0) for size in (q[1], q[3], v[3]))
    window = (int(mask.left), int(mask.right)) if windowed else None
    return Pattern(heads, key_size, value_size, scale, window, averages)
