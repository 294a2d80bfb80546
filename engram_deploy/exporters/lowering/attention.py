"""Cached, grouped-query attention, for written and traced decoders alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.exporters.graph import INT32
from engram_deploy.exporters.lowering.step import StepInputs
from engram_deploy.options import Precision

_HEAD_MULTIPLE = 16  # the fused kernels of both runtimes refuse other head sizes

# Cosines and sines, `[capacity, head size / 2]`, which pair the two halves of each head.
Rotation = tuple[ir.Value, ir.Value]


@dataclass(frozen=True)
class Heads:
    """One layer's attention. Its inputs are padded with zeros to `size`, which changes nothing."""

    count: int
    kv_count: int
    size: int
    scale: float
    window: int | None = None  # how many keys a query sees, its own among them
    softcap: float | None = None  # scores become `softcap * tanh(score / softcap)`

    @property
    def counts(self) -> list[int]:
        return [self.count, self.kv_count, self.kv_count]


def padded_size(head_size: int) -> int:
    return head_size + -head_size % _HEAD_MULTIPLE


class Attention(ABC):
    windowed = False  # whether it must be told how much of the cache to read

    def __init__(self, step: StepInputs, precision: Precision) -> None:
        self.graph, self.step, self.precision = step.graph, step, precision

    def attend(
        self, layer: int, heads: Heads, qkv: Sequence[ir.Value], rotation: Rotation | None
    ) -> ir.Value:
        """Rotates, appends to the cache, and attends, giving `[B, T, count * size]`.

        `qkv` has the queries, keys and values as `[B, T, width]`: apart, or side by side in one.
        """
        keys, values = (
            StateSpec(
                input=f"past_key_values.{layer}.{part}",
                output=f"present.{layer}.{part}",
                dtype=self.precision,
                heads=heads.kv_count,
                width=heads.size,
            )
            for part in ("key", "value")
        )
        return self._attend(heads, qkv, rotation, keys, values)

    def by_head(self, heads: Heads, qkv: Sequence[ir.Value]) -> Sequence[ir.Value]:
        """Queries, keys and values, each as `[B, T, its heads, size]`."""
        parts = [self.graph.op.Reshape(x, [0, 0, -1, heads.size]) for x in qkv]
        return parts if len(parts) > 1 else self.graph.split(parts[0], heads.counts, axis=2)

    @abstractmethod
    def _attend(
        self,
        heads: Heads,
        qkv: Sequence[ir.Value],
        rotation: Rotation | None,
        keys: StateSpec,
        values: StateSpec,
    ) -> ir.Value: ...


class FusedAttention(Attention):
    """ONNX Runtime's GroupQueryAttention, which reads only as much of the cache as is filled."""

    def _attend(
        self,
        heads: Heads,
        qkv: Sequence[ir.Value],
        rotation: Rotation | None,
        keys: StateSpec,
        values: StateSpec,
    ) -> ir.Value:
        g, past = self.graph, (self.step.past(keys), self.step.past(values))
        last_positions, new_tokens = self._lengths
        options = {"local_window_size": heads.window, "softcap": heads.softcap}

        def lower(step: StepInputs) -> Sequence[ir.Value]:
            # The operator needs only a bound on the lengths. The cache's size is one that a GPU
            # need not copy to the host.
            capacity = step.once(
                "capacity", lambda: g.op.Cast(g.op.Squeeze(g.size(past[0], 2), [0]), to=INT32)
            )
            inputs = [*[*qkv, None, None][:3], *past, last_positions, capacity]
            inputs += rotation or [None, None]
            if not step.single:
                # Several rows can take a chunk at once only with this input, which turns off
                # CUDA's decode kernels. Position ids, bias, sinks, scales and norms come before it.
                inputs += [*[None] * 7, new_tokens]
            return g.custom(
                "com.microsoft.GroupQueryAttention",
                *inputs,
                num_heads=heads.count,
                kv_num_heads=heads.kv_count,
                scale=heads.scale,
                do_rotary=int(rotation is not None),
                **{name: value for name, value in options.items() if value},
                _outputs=3,
            )

        mixed, present_keys, present_values = self.step.by_width(lower)
        self.step.present(keys, present_keys)
        self.step.present(values, present_values)
        return mixed

    @cached_property
    def _lengths(self) -> Sequence[ir.Value]:
        """Each row's last position, and its count of new tokens."""

        def lower(step: StepInputs) -> list[ir.Value]:
            op = self.graph.op
            if step.single:  # the count is not read, and an empty one costs no launch
                last = op.Cast(step.past_lengths, to=INT32)
                return [last, op.Slice(last, [0], [0])]
            # From the positions, which are on the GPU, and not from the shape, on the host.
            last = op.Cast(op.Gather(step.positions, -1, axis=1), to=INT32)
            return [last, op.Sub(op.Add(last, 1), op.Cast(step.past_lengths, to=INT32))]

        return self.step.by_width(lower)
