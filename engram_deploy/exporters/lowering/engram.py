"""The one lowering of an Engram layer, for every dialect."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.exporters.lowering.operators import StandardOperators
from engram_deploy.exporters.lowering.row_lengths import RowLengths
from engram_deploy.exporters.lowering.step import StepInputs
from engram_deploy.exporters.weights import Weight
from engram_deploy.models.spec import EngramSpec, table_name

_FEW_TAPS = 8
_LEAD_MULTIPLE = 64  # keeps every row of the state on a 256-byte boundary, as TensorRT needs


class EngramLowering:
    """Writes the layers of `spec`. Given a `step`, the fusion remembers earlier calls.

    Given `lengths`, it sees zeros past the end of each row.
    """

    def __init__(
        self,
        ops: StandardOperators,
        spec: EngramSpec,
        dim: int,
        tensors: Mapping[str, Tensor],
        step: StepInputs | None = None,
        lengths: RowLengths | None = None,
    ) -> None:
        self.ops, self.graph, self.spec, self.dim = ops, ops.graph, spec, dim
        self.tensors, self.step, self.lengths = tensors, step, lengths
        self.channels = spec.branches * dim
        self.lead = spec.lookback + -spec.lookback % _LEAD_MULTIPLE

    def memory(self, layer: int, rows: ir.Value) -> ir.Value:
        """`[B, T, heads]` table rows to `[B, T, heads * d_mem]`."""
        g, name = self.graph, table_name(layer)
        values = g.op.Gather(g.weight(name, self.tensors[name], "table"), rows)
        return g.op.Reshape(values, [0, 0, -1])

    def key_value_weight(self, layer: int, kind: str = "weight") -> Tensor:
        return torch.cat(
            [self.tensors[f"engrams.{layer}.{n}_proj.{kind}"] for n in ("key", "value")]
        )

    def project(self, layer: int, memory: ir.Value) -> ir.Value:
        """The keys and the value side by side, without their biases: `[B, T, channels + dim]`."""
        weight = Weight(
            f"engrams.{layer}.key_value_proj.weight",
            "matrix",
            (self.channels + self.dim, self.spec.heads * self.spec.d_mem),
            partial(self.key_value_weight, layer),
            transposed=True,
            measured_as=f"engrams.{layer}.key_proj.weight",
        )
        return self.ops.multiply(memory, weight)

    def delta(
        self, layer: int, hidden: ir.Value, projected: ir.Value, factor: float = 1, gain: float = 1
    ) -> ir.Value:
        """What the layer adds to `hidden`, in its shape. Both are `factor` times their true size.

        All but the dense layers is fp32 in every bundle, since the gate is singular at 0.
        The keys and the value in `projected` are `gain` times smaller than the true ones.
        """
        g, ops, prefix = self.graph, self.ops, f"engrams.{layer}"
        with g.precision("full"):
            projected = self._times(projected, gain)
            if self.spec.biases:
                bias = self.key_value_weight(layer, "bias")
                projected = g.op.Add(projected, g.weight(f"{prefix}.key_value_proj.bias", bias))
            keys, value = g.split(projected, [self.channels, self.dim], axis=2)
            query = self._times(hidden, 1 / factor)
            query = query if self.spec.streams else g.op.Unsqueeze(query, [2])
            scales = self._scale(f"{prefix}.norm_k"), self._scale(f"{prefix}.norm_q")
            gated = ops.gate(self.spec, self.dim, self._by_branch(keys), query, value, *scales)
            fused = self._fuse(layer, gated, factor)
            if self.spec.streams:
                return self._by_branch(fused)
            if self.spec.branches == 1:
                return fused
            return ops.sum_rows(self._by_branch(fused), self.spec.branches)

    def _fuse(self, layer: int, gated: ir.Value, factor: float) -> ir.Value:
        """`[B, T, branches, dim]` with its fusion added, as `[B, T, channels]`, times `factor`."""
        op, ops, spec, prefix = self.graph.op, self.ops, self.spec, f"engrams.{layer}"
        flat = op.Reshape(gated, [0, 0, self.channels])
        if spec.fusion == "none":
            return self._times(flat, factor)
        if spec.fusion == "mlp":
            joined = op.Reshape(self._taps(layer, gated), [0, -1, spec.kernel_size * self.channels])
            with self.graph.precision("half"):
                inner = op.Gelu(self._linear(joined, f"{prefix}.fusion_mlp.0"))
            return self._times(op.Add(flat, self._linear(inner, f"{prefix}.fusion_mlp.2")), factor)
        name = f"{prefix}.conv.weight"
        weights = self.tensors[name][:, 0].T.float().clone()  # [kernel, channels]
        if spec.fusion == "normed_conv":
            scale = self._scale(f"{prefix}.norm_conv")
            normed = ops.branch_norm(gated, scale, self.dim, spec.fusion_norm_eps)
            mixed = ops.silu(self._conv(layer, normed, self.graph.weight(name, weights)))
            return self._times(op.Add(flat, mixed), factor)
        own, straddled = divmod(spec.lookback, spec.dilation)
        if straddled:
            mixed = self._conv(layer, gated, self.graph.weight(name, weights))
            return self._times(op.Add(flat, mixed), factor)
        # The token's own frame is one of the taps, so its weight does the adding. The runtime
        # multiplies the weights by the factor once, as it loads them.
        weights[own] += 1
        return self._conv(layer, gated, self._times(self.graph.weight(name, weights), factor))

    def _conv(self, layer: int, values: ir.Value, weights: ir.Value) -> ir.Value:
        """The depthwise conv, `[B, T, channels]`."""
        op, spec = self.graph.op, self.spec
        if self.step is None and spec.kernel_size <= _FEW_TAPS:
            flat = op.Reshape(self._within_rows(values), [0, 0, self.channels])
            return self.ops.conv(spec, flat, weights)
        weighted = op.Mul(self._taps(layer, values), weights)
        return op.Squeeze(self.ops.sum_rows(weighted, self.spec.kernel_size), [1])

    def _taps(self, layer: int, values: ir.Value) -> ir.Value:
        """Each token's taps, oldest first: `[B, 1, T, kernel, channels]`."""
        g, spec = self.graph, self.spec
        frames = g.op.Reshape(self._within_rows(values), [0, 1, -1, self.channels])
        if self.step is None or spec.lookahead or not spec.reach:
            padded = g.op.Pad(frames, [0, 0, spec.lookback, 0, 0, 0, spec.lookahead, 0])
            starts = g.op.Unsqueeze(g.arange(g.size(values, 1)), [1])
            return g.op.Gather(padded, g.op.Add(starts, g.constant(self._spacing)), axis=2)
        state = StateSpec(
            input=f"past_engram.{layer}.frames",
            output=f"present_engram.{layer}.frames",
            dtype="fp32",
            heads=1,
            width=self.channels,
            lead=self.lead,
        )
        return g.op.GatherND(
            self.step.write(state, frames), self._tap_slots(self.step), batch_dims=2
        )

    def _within_rows(self, values: ir.Value) -> ir.Value:  # [B, T, branches, dim]
        if not (self.lengths and self.spec.lookahead):
            return values
        op = self.graph.op
        return op.Where(op.Unsqueeze(self.lengths.real, [2, 3]), values, 0.0)

    @property
    def _spacing(self) -> np.ndarray:
        return np.arange(self.spec.kernel_size) * self.spec.dilation

    def _tap_slots(self, step: StepInputs) -> ir.Value:  # [B, 1, T, kernel, 1]
        g, shifts = self.graph, self._spacing[:, None] + self.lead - self.spec.lookback

        def lower(branch: StepInputs) -> list[ir.Value]:
            return [g.op.Add(g.op.Unsqueeze(branch.positions, [1, 3, 4]), g.constant(shifts))]

        return step.once(f"taps {shifts.tolist()}", lambda: step.by_width(lower)[0])

    def _times(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.graph.op.Mul(x, factor)

    def _linear(self, x: ir.Value, module: str) -> ir.Value:
        return self.ops.linear(x, f"{module}.weight", self.tensors[f"{module}.weight"])

    def _scale(self, module: str) -> ir.Value:  # [branches, dim]
        name = f"{module}.weight"
        return self.graph.weight(name, self.tensors[name].reshape(-1, self.dim))

    def _by_branch(self, x: ir.Value) -> ir.Value:
        return self.graph.op.Reshape(x, [0, 0, self.spec.branches, self.dim])
