"""An encoder's attention, full or windowed and with or without padding, in linear memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import FLOAT, Graph
from engram_deploy.exporters.lowering.row_lengths import RowLengths
from engram_deploy.options import Precision

_HEAD_MULTIPLE = 16  # a GPU's fused kernels refuse other head sizes
RUN_MULTIPLE = 8  # CUDA's fused kernel takes a mask only if its rows are aligned
_SMALLEST_BLOCK, _CPU_GROUPS = 32, 4
# Up to this many tokens, CUDA scores the keys outside a window too, which spares it the copies
# that cut a row into blocks.
_DENSE_LENGTH = 768


@dataclass(frozen=True)
class Pattern:
    heads: int
    key_size: int
    value_size: int
    scale: float
    window: tuple[int, int] | None  # how far a query sees to its left and to its right
    averages: bool  # a query that sees no key gives the mean of all values, and not zeros


@dataclass(frozen=True)
class Tokens:
    """Which tokens an attention layer is given, and which of them are padding."""

    queries: ir.Value  # [W]: consecutive positions
    keys: ir.Value  # [S]: consecutive positions, which cover all that those queries see
    key_bias: ir.Value | None  # [B or 1, T]
    query_marks: ir.Value | None  # [B or 1, T]: false for a query that sees nothing
    lengths: RowLengths | None = None  # no key past these is seen
    is_whole: bool = True  # both the queries and the keys are all of the row
    has_plain_masks: bool = False  # they hide no token at which every input has its default

    @property
    def is_masked(self) -> bool:
        return self.key_bias is not None or self.query_marks is not None


@dataclass(frozen=True)
class _Blocks:
    """Blocks of queries, each with the run of keys that any of them sees."""

    groups: list[list[ir.Value]]  # of heads: their queries and keys among `[T * heads]` vectors
    order: ir.Value  # [W, heads]: where each query's heads lie among the blocks' results
    bias: ir.Value  # [B * blocks, 1, block, run]
    seen: ir.Value | None  # [B, W, 1]: 0 for a query that sees no key, and 1 for the others


class EncoderAttention:
    def __init__(self, graph: Graph, runtime: str, precision: Precision) -> None:
        self.graph, self._runtime = graph, runtime
        self._hidden = -3e4 if precision == "fp16" else -1e9  # finite, so that no row becomes NaN
        # Layers of one kind share these, so they are written outside any branch.
        self._blocks, self._bias = cache(self._blocks_once), cache(self._bias_once)
        self._dense, self._band = cache(self._dense_once), cache(self._band_once)
        self._is_unpadded = cache(self._is_unpadded_once)

    def attend(
        self, q: ir.Value, k: ir.Value, v: ir.Value, pattern: Pattern, tokens: Tokens
    ) -> ir.Value:
        """`[B, W, heads * size]` queries against `[B, S, heads * size]` keys and values."""
        g, window, lengths = self.graph, pattern.window, tokens.lengths
        # Blocks also serve a step without masks, if it is long. Full attention then needs no bias.
        bias = self._bias(tokens.key_bias, lengths, bool(window) and tokens.has_plain_masks)
        blocks = self._blocks(window, pattern.heads, tokens, bias) if window else None

        def masked() -> ir.Value:
            if blocks:
                mixed = self._windowed(q, k, v, pattern, blocks)
                return self._without_blind(mixed, v, pattern, tokens, blocks.seen)
            seen = None
            if bias is not None and tokens.key_bias is not None:
                seen = g.op.Unsqueeze(self._sees_any(bias), [-1])
            return self._without_blind(self._full(q, k, v, pattern, bias), v, pattern, tokens, seen)

        def either(condition: ir.Value, shorter: Callable[[], ir.Value]) -> ir.Value:
            return g.choose(condition, lambda holds: [shorter() if holds else masked()])[0]

        if self._runtime == "cpu" and bias is not None and not window:
            return either(
                self._is_unpadded(bias),
                lambda: self._without_blind(self._full(q, k, v, pattern), v, pattern, tokens),
            )
        # TensorRT would build both branches, and wait for the condition in the middle of a run.
        if self._runtime != "cuda" or not (lengths and tokens.has_plain_masks):
            return masked()
        if window:
            fits, mask = self._dense(window, tokens, lengths)
            return either(fits, lambda: self._full(q, k, v, pattern, mask=mask))
        flash = partial(self._full, q, k, v, pattern, counts=lengths.counts)
        return either(lengths.is_unmasked, flash) if tokens.is_masked else flash()

    def _full(
        self,
        q: ir.Value,
        k: ir.Value,
        v: ir.Value,
        pattern: Pattern,
        bias: ir.Value | None = None,
        mask: ir.Value | None = None,
        counts: ir.Value | None = None,
    ) -> ir.Value:
        """Given a mask, the fused kernels would hold all scores, or need a mask as large.

        So the keys' bias becomes one more channel of each head, which every query reads. Only
        CUDA takes such a `mask`, or the `counts` of each row's keys.
        """
        g, op, heads = self.graph, self.graph.op, pattern.heads
        key_size = pattern.key_size + (bias is not None)
        size = self._kernel_size(max(key_size, pattern.value_size))
        with g.precision("half"):
            if bias is not None:
                q = self._widened(q, heads, pattern.key_size, key_size, 1 / pattern.scale)
                shape = op.Concat(op.Shape(k, end=2), [heads, 1], axis=0)
                column = op.Expand(op.Unsqueeze(bias, [2, 3]), shape)
                k = op.Concat(op.Reshape(k, [0, 0, heads, -1]), column, axis=3)
                k = op.Reshape(k, [0, 0, -1])
            q, k = (self._widened(x, heads, key_size, size) for x in (q, k))
            v = self._widened(v, heads, pattern.value_size, size)
            if self._runtime == "tensorrt":
                parts = (op.Reshape(x, [0, 0, heads, size]) for x in (q, k, v))
                by_head = (op.Transpose(x, perm=[0, 2, 1, 3]) for x in parts)
                mixed = op.Transpose(op.Attention(*by_head, scale=pattern.scale), perm=[0, 2, 1, 3])
                mixed = op.Reshape(mixed, [0, 0, -1])
            elif self._runtime == "cuda":  # there, MultiHeadAttention needs cuDNN
                settings = {"q_num_heads": heads, "kv_num_heads": heads, "scale": pattern.scale}
                mixed = op.Attention(q, k, v, mask, None, None, counts, **settings)
            else:  # on a CPU, Attention holds all scores
                name = "com.microsoft.MultiHeadAttention"
                mixed = g.custom(name, q, k, v, num_heads=heads, scale=pattern.scale)
            return self._widened(mixed, heads, size, pattern.value_size)

    def _windowed(
        self, q: ir.Value, k: ir.Value, v: ir.Value, pattern: Pattern, blocks: _Blocks
    ) -> ir.Value:
        """Each block is a row of a batch. One Gather both cuts the blocks and parts the heads."""
        g, op, heads = self.graph, self.graph.op, pattern.heads
        size = self._kernel_size(max(pattern.key_size, pattern.value_size))
        group = heads // len(blocks.groups)

        def in_blocks(x: ir.Value, indices: ir.Value) -> ir.Value:
            return g.reshape(op.Gather(x, indices, axis=1), [-1, group], g.size(indices, 2), [size])

        with g.precision("half"):
            own_sizes = (q, pattern.key_size), (k, pattern.key_size), (v, pattern.value_size)
            flat = [
                op.Reshape(self._widened(x, heads, own, size), [0, -1, size])
                for x, own in own_sizes
            ]
            parts = []
            for queries, keys in blocks.groups:
                inputs = map(in_blocks, flat, (queries, keys, keys))
                parts.append(op.Attention(*inputs, blocks.bias, scale=pattern.scale))
            mixed = op.Concat(*parts, axis=1) if parts[1:] else parts[0]
            rows = g.reshape(mixed, g.size(q, 0), [-1, size])
            mixed = op.Gather(rows, blocks.order, axis=1)
            return self._widened(op.Reshape(mixed, [0, 0, -1]), heads, size, pattern.value_size)

    def _blocks_once(
        self, window: tuple[int, int], heads: int, tokens: Tokens, key_bias: ir.Value | None
    ) -> _Blocks:
        """The blocks share the queries evenly, and a run at an end of the row is moved inwards."""
        g, op, (left, right) = self.graph, self.graph.op, window
        count, held = g.size(tokens.queries, 0), g.size(tokens.keys, 0)
        blocks = self._parts(count, g.constant([max(_SMALLEST_BLOCK, (left + right) // 2)]))
        block = self._parts(count, blocks)
        run = op.Min(op.Add(block, left + right), held)
        run = op.Mul(self._parts(run, g.constant([RUN_MULTIPLE])), RUN_MULTIPLE)
        starts = op.Unsqueeze(op.Mul(g.arange(blocks), block), [1])
        queries = op.Min(op.Add(starts, g.arange(block)), op.Sub(count, 1))
        offset = op.Slice(tokens.keys, [0], [1])
        places = op.Sub(op.Gather(tokens.queries, queries), offset)  # counted as the keys are
        firsts = op.Min(op.Sub(op.Slice(places, [0], [1], [1]), left), op.Sub(held, run))
        keys = op.Add(op.Max(firsts, 0), g.arange(run))
        distances = op.Sub(op.Unsqueeze(keys, [1]), op.Unsqueeze(places, [2]))
        near = op.And(op.GreaterOrEqual(distances, -left), op.LessOrEqual(distances, right))
        near = op.And(near, op.Unsqueeze(op.Less(keys, held), [1]))
        keys = op.Min(keys, op.Sub(held, 1))
        own: ir.Value | float = 0.0
        if key_bias is not None:
            own = op.Gather(key_bias, op.Add(keys, offset), axis=1)
            own = op.Unsqueeze(own, [2])
        rows = op.Concat(g.size(g.main.inputs[0], 0), [1, 1, 1], axis=0)
        bias = op.Expand(op.Where(near, own, self._hidden), rows)  # [B, blocks, block, run]
        seen = None
        if tokens.key_bias is not None:
            seen = op.Slice(op.Reshape(self._sees_any(bias), [0, -1, 1]), [0], count, [1])
        # A CPU holds the gathered keys and values and the scores, so it takes few heads at a time.
        parts = math.gcd(heads, _CPU_GROUPS) if self._runtime == "cpu" else 1
        firsts = [op.Mul(op.Unsqueeze(indices, [1]), heads) for indices in (queries, keys)]
        groups = [  # each `[blocks, heads in the group, block or run]`
            [op.Add(first, g.constant(group[:, None])) for first in firsts]
            for group in np.split(np.arange(heads), parts)
        ]
        order = g.reshape(g.arange(op.Mul(op.Mul(blocks, block), heads)), blocks, [heads], block)
        order = op.Reshape(op.Transpose(order, perm=[0, 2, 1]), [-1, heads])
        bias = g.reshape(bias, [-1, 1], block, run)
        return _Blocks(groups, op.Slice(order, [0], count, [0]), bias, seen)

    def _dense_once(
        self, window: tuple[int, int], tokens: Tokens, lengths: RowLengths
    ) -> tuple[ir.Value, ir.Value]:
        """Whether a step can do without blocks, and the `[B, 1, W, S]` mask for one that can."""
        g, op, band, real = self.graph, self.graph.op, self._band(window), lengths.real
        length = g.size(g.main.inputs[0], 1)
        with g.precision("half"):
            if tokens.is_whole:
                held, band = length, op.Slice(band, [0, 0], op.Concat(length, length, axis=0))
            else:
                held, real = g.size(tokens.keys, 0), op.Gather(real, tokens.keys, axis=1)
                band = op.Gather(op.Gather(band, tokens.queries), tokens.keys, axis=1)
            mask = op.Where(op.Unsqueeze(real, [1, 2]), band, self._hidden)
        spare = op.Sub(held, op.Mul(op.Div(held, RUN_MULTIPLE), RUN_MULTIPLE))
        # It is written with the few operators that the CUDA backend lets the host run.
        misfit = op.Max(op.Sub(length, _DENSE_LENGTH), spare)
        if tokens.is_masked:
            misfit = op.Where(lengths.is_unmasked, misfit, g.constant([1]))
        return op.Equal(misfit, 0), mask

    def _band_once(self, window: tuple[int, int]) -> ir.Value:
        """The window as a bias. ONNX Runtime works this out as it loads the graph."""
        op, (left, right) = self.graph.op, window
        places = op.Range(0, _DENSE_LENGTH, 1)
        distances = op.Sub(places, op.Unsqueeze(places, [1]))
        near = op.And(op.GreaterOrEqual(distances, -left), op.LessOrEqual(distances, right))
        return op.Where(near, 0.0, self._hidden)

    def _without_blind(
        self,
        mixed: ir.Value,
        v: ir.Value,
        pattern: Pattern,
        tokens: Tokens,
        seen: ir.Value | None = None,
    ) -> ir.Value:
        """Gives the queries that see no key what PyTorch gives them."""
        g, op = self.graph, self.graph.op
        if tokens.query_marks is not None:
            marks = op.Gather(op.Cast(tokens.query_marks, to=FLOAT), tokens.queries, axis=1)
            marks = op.Unsqueeze(marks, [2])
            seen = marks if seen is None else op.Mul(seen, marks)
        if seen is None:
            return mixed
        with g.precision("half"):
            mixed = op.Mul(mixed, seen)
        if not pattern.averages:
            return mixed
        with g.precision("full"):  # a product, since on CUDA a mean over this axis needs cuDNN
            if tokens.lengths:
                real = op.Unsqueeze(op.Cast(tokens.lengths.real, to=FLOAT), [1])
                shares = op.Div(real, op.ReduceSum(real, [-1]))
                shares.shape = v.shape and ir.Shape([v.shape[0], 1, v.shape[1]])
            else:
                count = g.size(v, 1)
                share = op.Div(1.0, op.Cast(count, to=FLOAT))
                shares = op.Expand(share, op.Concat([1], count, axis=0))
            return op.Add(mixed, op.Mul(op.Sub(1.0, seen), op.MatMul(shares, v)))

    def _bias_once(
        self, key_bias: ir.Value | None, lengths: RowLengths | None, may_skip: bool
    ) -> ir.Value | None:
        """`[B or 1, T]`: all that is added to the keys' scores, apart from a window."""
        g = self.graph

        def lower(is_unmasked: bool) -> list[ir.Value]:
            own = g.constant(0, np.float32)
            with g.precision("full"):
                if not is_unmasked:
                    own = g.op.Max(key_bias, self._hidden)
                return [g.op.Where(lengths.real, own, self._hidden) if lengths else own]

        if lengths and key_bias is not None and may_skip and self._runtime == "cuda":
            return g.choose(lengths.is_unmasked, lower)[0]
        return lower(key_bias is None)[0] if lengths or key_bias is not None else None

    def _is_unpadded_once(self, bias: ir.Value) -> ir.Value:
        op = self.graph.op
        return op.Equal(op.ReduceSum(op.Reshape(op.Abs(bias), [-1]), keepdims=0), 0.0)

    def _sees_any(self, bias: ir.Value) -> ir.Value:
        """1 or 0, for the last axis. It is a sum, since on CUDA a maximum needs cuDNN."""
        op = self.graph.op
        return op.Sign(op.ReduceSum(op.Cast(op.Greater(bias, self._hidden), to=FLOAT), [-1]))

    def _parts(self, total: ir.Value, size: ir.Value) -> ir.Value:
        """`total / size`, rounded up."""
        op = self.graph.op
        return op.Div(op.Add(total, op.Sub(size, 1)), size)

    def _kernel_size(self, size: int) -> int:
        return size if self._runtime == "cpu" else size + -size % _HEAD_MULTIPLE

    def _widened(self, x: ir.Value, heads: int, size: int, to: int, fill: float = 0) -> ir.Value:
        """`[B, T, heads * size]`, with each head filled up or cut to `to` channels."""
        if size == to:
            return x
        op = self.graph.op
        x = op.Reshape(x, [0, 0, heads, size])
        x = (
            op.Pad(x, [0, to - size], float(fill), [3])
            if to > size
            else op.Slice(x, [0], [to], [3])
        )
        return op.Reshape(x, [0, 0, heads * to])
