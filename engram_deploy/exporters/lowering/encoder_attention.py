"""An encoder's attention, full or windowed and with or without padding, in linear memory."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from engram_deploy.exporters.graph import FLOAT, Graph
from engram_deploy.options import Precision

_HEAD_MULTIPLE = 16  # a GPU's fused kernels refuse other head sizes
_RUN_MULTIPLE = 8  # CUDA's fused kernel takes a mask only if its rows are aligned
_SMALLEST_BLOCK, _CPU_GROUPS = 32, 4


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


@dataclass(frozen=True)
class _Blocks:
    """Blocks of queries, each with the run of keys that any of them sees."""

    queries: ir.Value  # [blocks, block]: indices among the W queries
    keys: ir.Value  # [blocks, run]: indices among the S keys
    bias: ir.Value  # [B * blocks, 1, block, run]
    seen: ir.Value | None  # [B, W, 1]: 0 for a query that sees no key, and 1 for the others


class EncoderAttention:
    def __init__(self, graph: Graph, runtime: str, precision: Precision) -> None:
        self.graph, self._runtime = graph, runtime
        self._hidden = -3e4 if precision == "fp16" else -1e9  # finite, so that no row becomes NaN
        # Layers of one kind share these.
        self._blocks, self._bias = cache(self._blocks_once), cache(self._bias_once)
        self._indices, self._order = cache(self._indices_once), cache(self._order_once)
        self._is_unpadded = cache(self._is_unpadded_once)

    def attend(
        self, q: ir.Value, k: ir.Value, v: ir.Value, pattern: Pattern, tokens: Tokens
    ) -> ir.Value:
        """`[B, W, heads * size]` queries against `[B, S, heads * size]` keys and values."""
        g = self.graph
        if pattern.window:
            blocks = self._blocks(pattern.window, tokens)
            mixed = self._windowed(q, k, v, pattern, blocks, g.size(q, 1))
            return self._without_blind(mixed, v, pattern, tokens, blocks.seen)
        if tokens.key_bias is None:
            return self._without_blind(self._full(q, k, v, pattern, None), v, pattern, tokens, None)
        bias = self._bias(tokens.key_bias)

        def lower(is_unpadded: bool) -> list[ir.Value]:
            if is_unpadded:
                return [self._without_blind(self._full(q, k, v, pattern, None), v, pattern, tokens)]
            seen = g.op.Unsqueeze(self._sees_any(bias), [-1])
            mixed = self._full(q, k, v, pattern, bias)
            return [self._without_blind(mixed, v, pattern, tokens, seen)]

        # TensorRT would build both branches, and wait for the condition in the middle of a run.
        if self._runtime == "tensorrt":
            return lower(False)[0]
        return g.choose(self._is_unpadded(bias), lower)[0]

    def _full(
        self, q: ir.Value, k: ir.Value, v: ir.Value, pattern: Pattern, bias: ir.Value | None
    ) -> ir.Value:
        """Given a mask, the fused kernels would hold all scores, or need a mask as large.

        So the keys' bias becomes one more channel of each head, which every query reads.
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
                counts = {"q_num_heads": heads, "kv_num_heads": heads}
                mixed = op.Attention(q, k, v, scale=pattern.scale, **counts)
            else:  # on a CPU, Attention holds all scores
                name = "com.microsoft.MultiHeadAttention"
                mixed = g.custom(name, q, k, v, num_heads=heads, scale=pattern.scale)
            return self._widened(mixed, heads, size, pattern.value_size)

    def _windowed(
        self,
        q: ir.Value,
        k: ir.Value,
        v: ir.Value,
        pattern: Pattern,
        blocks: _Blocks,
        count: ir.Value,
    ) -> ir.Value:
        """Each block is a row of a batch. One Gather both cuts the blocks and parts the heads."""
        g, op, heads = self.graph, self.graph.op, pattern.heads
        size = self._kernel_size(max(pattern.key_size, pattern.value_size))
        # A CPU holds the gathered keys and values and the scores, so it takes few heads at a time.
        group = heads // math.gcd(heads, _CPU_GROUPS) if self._runtime == "cpu" else heads

        def in_blocks(x: ir.Value, indices: ir.Value) -> ir.Value:
            return g.reshape(op.Gather(x, indices, axis=1), [-1, group], g.size(indices, 2), [size])

        with g.precision("half"):
            own_sizes = (q, pattern.key_size), (k, pattern.key_size), (v, pattern.value_size)
            flat = [
                op.Reshape(self._widened(x, heads, own, size), [0, -1, size])
                for x, own in own_sizes
            ]
            parts = []
            for first in range(0, heads, group):
                queries, keys = self._indices(blocks, heads, range(first, first + group))
                inputs = map(in_blocks, flat, (queries, keys, keys))
                parts.append(op.Attention(*inputs, blocks.bias, scale=pattern.scale))
            mixed = op.Concat(*parts, axis=1) if parts[1:] else parts[0]
            rows = g.reshape(mixed, g.size(q, 0), [-1, size])
            mixed = op.Gather(rows, op.Slice(self._order(blocks, heads), [0], count, [0]), axis=1)
            return self._widened(op.Reshape(mixed, [0, 0, -1]), heads, size, pattern.value_size)

    def _blocks_once(self, window: tuple[int, int], tokens: Tokens) -> _Blocks:
        """The blocks share the queries evenly, and a run at an end of the row is moved inwards."""
        g, op, (left, right) = self.graph, self.graph.op, window
        count, held = g.size(tokens.queries, 0), g.size(tokens.keys, 0)
        blocks = self._parts(count, g.constant([max(_SMALLEST_BLOCK, (left + right) // 2)]))
        block = self._parts(count, blocks)
        run = op.Min(op.Add(block, left + right), held)
        run = op.Mul(self._parts(run, g.constant([_RUN_MULTIPLE])), _RUN_MULTIPLE)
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
        if tokens.key_bias is not None:
            own = op.Gather(self._bias(tokens.key_bias), op.Add(keys, offset), axis=1)
            own = op.Unsqueeze(own, [2])
        rows = op.Concat(g.size(g.main.inputs[0], 0), [1, 1, 1], axis=0)
        bias = op.Expand(op.Where(near, own, self._hidden), rows)  # [B, blocks, block, run]
        seen = None
        if tokens.key_bias is not None:
            seen = op.Slice(op.Reshape(self._sees_any(bias), [0, -1, 1]), [0], count, [1])
        bias = g.reshape(bias, [-1, 1], block, run)
        return _Blocks(queries, keys, bias, seen)

    def _indices_once(self, blocks: _Blocks, heads: int, group: range) -> list[ir.Value]:
        """Of the queries and of the keys among `[T * heads]` vectors: `[blocks, group, n]`."""
        op, head = self.graph.op, self.graph.constant(np.array(group)[:, None])
        return [
            op.Add(op.Mul(op.Unsqueeze(indices, [1]), heads), head)
            for indices in (blocks.queries, blocks.keys)
        ]

    def _order_once(self, blocks: _Blocks, heads: int) -> ir.Value:
        """Where each query's heads lie among `[blocks * heads * block]` results: `[n, heads]`."""
        g, op = self.graph, self.graph.op
        count, block = g.size(blocks.queries, 0), g.size(blocks.queries, 1)
        places = g.arange(op.Mul(op.Mul(count, block), heads))
        places = g.reshape(places, count, [heads], block)
        return op.Reshape(op.Transpose(places, perm=[0, 2, 1]), [-1, heads])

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
            count = g.size(v, 1)
            shares = op.Expand(op.Div(1.0, op.Cast(count, to=FLOAT)), op.Concat([1], count, axis=0))
            return op.Add(mixed, op.Mul(op.Sub(1.0, seen), op.MatMul(shares, v)))

    def _bias_once(self, key_bias: ir.Value) -> ir.Value:
        return self.graph.op.Max(key_bias, self._hidden)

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
