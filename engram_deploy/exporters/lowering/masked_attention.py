"""Attention in standard operators: over a window of the cache, under an explicit mask.

TensorRT aligns `is_causal` to the top left and silently drops `nonpad_kv_seqlen`, so the mask is
the only way to say where each row stands.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.bundle.ports import CACHE_WINDOW
from engram_deploy.exporters.lowering.attention import Attention, Heads, Rotation


class MatMulAttention(Attention):
    """Products and a softmax. Heads that share keys are stacked, so that no key is repeated."""

    windowed = True

    def _attend(
        self,
        heads: Heads,
        qkv: Sequence[ir.Value],
        rotation: Rotation | None,
        keys: StateSpec,
        values: StateSpec,
    ) -> ir.Value:
        op, step = self.graph.op, self.step
        with self.graph.precision("half"):  # that of the cache, whatever the inputs were made in
            q, k, v = (op.Transpose(x, perm=[0, 2, 1, 3]) for x in self.by_head(heads, qkv))
        if rotation:
            q, k = (op.RotaryEmbedding(x, *rotation, step.positions) for x in (q, k))
        # TensorRT needs a cache of a fixed length, so the filled part is copied out of it.
        q, k, v = self._in_one_kernel(heads, q, k, v)
        caches = step.write(keys, k), step.write(values, v)
        filled = (op.Gather(cache, self._slots, axis=2) for cache in caches)
        mixed = self._weigh(heads, q, *self._in_one_kernel(heads, *filled))
        return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def _in_one_kernel(self, heads: Heads, *values: ir.Value) -> Sequence[ir.Value]:
        """Joins `[queries,] keys, values` and parts them again, which only TensorRT gains from.

        It copies nothing more for this, and makes them in one kernel instead of one each.
        """
        if self.step.capacity is None:
            return values
        counts = heads.counts[-len(values) :]
        return self.graph.split(self.graph.op.Concat(*values, axis=1), counts, axis=1)

    def _weigh(self, heads: Heads, q: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        """`[B, heads, T, size]` queries against `[B, kv heads, window, size]` keys and values."""
        op = self.graph.op
        by_group, by_head = [0, heads.kv_count, -1, 0], [0, heads.count, -1, 0]
        stacked = op.Reshape(op.Mul(q, heads.scale), by_group)
        scores = op.Reshape(op.MatMul(stacked, op.Transpose(keys, perm=[0, 1, 3, 2])), by_head)
        if heads.softcap:
            scores = op.Mul(op.Tanh(op.Div(scores, heads.softcap)), heads.softcap)
        masked = op.Where(self._visible(heads), scores, float(np.finfo(np.float32).min))
        weights = op.Reshape(op.Softmax(masked, axis=-1), by_group)
        return op.Reshape(op.MatMul(weights, values), by_head)

    @property
    def _slots(self) -> ir.Value:  # [window]
        g, step = self.graph, self.step
        return step.once("slots", lambda: g.arange(g.size(step.inputs[CACHE_WINDOW], 0)))

    def _visible(self, heads: Heads) -> ir.Value:  # [B, 1, T, window]
        return self.step.once(f"visible {heads.window}", partial(self._mask, heads.window))

    def _mask(self, reach: int | None) -> ir.Value:
        op = self.graph.op
        queries = op.Unsqueeze(self.step.positions, [1, 3])
        causal = op.LessOrEqual(self._slots, queries)
        return op.And(causal, op.Greater(self._slots, op.Sub(queries, reach))) if reach else causal


class OperatorAttention(MatMulAttention):
    """The Attention operator, which TensorRT builds as one kernel, but not in fp32."""

    def _weigh(self, heads: Heads, q: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
        if heads.softcap:  # written out, so as not to rest on the operator's own cap
            return super()._weigh(heads, q, keys, values)
        return self.graph.op.Attention(q, keys, values, self._visible(heads), scale=heads.scale)
