"""Rounding weights and tables to integers. Export stores the result; verification repeats it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

if TYPE_CHECKING:
    from engram_deploy.bundle.manifest import ExportOptions

BITS = {"int8": 8, "int4": 4}
# docs/quantization.md compares the block sizes.
_BLOCK = 64
# Multiples of the plain step that int4 tries. Below 1 clips the largest weight for a finer grid.
_STEP_FACTORS = (1.0, 0.88, 0.92, 0.96, 1.04, 1.08, 1.14)
_BALANCE = 0.16  # the power of an input's mean square that moves into its weights
# Each module whose outputs can be scaled one by one, and the layers that read them.
_FEEDS = {
    "norm1": ("attention.wq", "attention.wk", "attention.wv"),
    "norm2": ("feed_forward.w1", "feed_forward.w3"),
    "feed_forward.w3": ("feed_forward.w2",),
}


@dataclass(frozen=True)
class Scheme:
    """Each `block` values of a row share one scale: `value = code * scale`."""

    bits: int
    block: int
    signed_scales: bool = False  # lets a block's peak take the one extra negative code

    def quantize(self, rows: Tensor, importance: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`[R, K]` to int8 codes, `[R, blocks, block]`, and fp32 scales, `[R, blocks, 1]`.

        With each column's `importance`, int4 searches for the scale with the least weighted error.
        """
        blocks, half = self._blocks(rows.float()), 1 << self.bits - 1
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        if self.signed_scales:
            plain = torch.where(high > -low, high, low) / -half
        else:
            plain = torch.maximum(high / (half - 0.5), low / -(half + 0.5))
        plain = torch.where(plain == 0, 1.0, plain)

        def codes_for(step: Tensor) -> Tensor:
            return (blocks / step).round_().clamp_(-half, half - 1)

        if importance is None or self.bits == 8:  # at 8 bits, the search gains nothing
            return codes_for(plain).to(torch.int8), plain
        # Summed in fp64, so that every machine picks the same winner.
        weights = self._blocks(importance.double()[None])
        weighted, fits, scales = weights * blocks, [], []
        for factor in _STEP_FACTORS:
            codes = codes_for(plain * factor).double()
            overlap = torch.linalg.vecdot(weighted, codes)
            scales.append(overlap / torch.linalg.vecdot(codes.square_(), weights).clamp_min(1e-300))
            fits.append(overlap * scales[-1])  # least squares: the error is a constant minus this
        best = torch.stack(fits, -1).argmax(-1, keepdim=True)
        scale = torch.stack(scales, -1).gather(-1, best).float()
        codes = codes_for(plain * torch.tensor(_STEP_FACTORS)[best])
        return codes.to(torch.int8), torch.where(scale == 0, plain, scale)

    def rounded(
        self,
        rows: Tensor,
        importance: Tensor | None = None,
        scale_type: torch.dtype = torch.float32,
    ) -> Tensor:
        codes, scales = self.quantize(rows, importance)
        return (codes * narrowed_scales(scales, scale_type).float()).flatten(1)[:, : rows.shape[1]]

    def pack(self, codes: Tensor, offset: bool) -> Tensor:
        """Codes as bytes, low nibble first: in two's complement, or `offset` to be unsigned."""
        values = (codes.view(torch.uint8) + (offset << self.bits - 1)) & (1 << self.bits) - 1
        return values if self.bits == 8 else values[..., ::2] | values[..., 1::2] << 4

    def _blocks(self, rows: Tensor) -> Tensor:
        return F.pad(rows, (0, -rows.shape[1] % self.block)).unflatten(1, (-1, self.block))


def narrowed_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """TensorRT refuses a scale of 0, which a tiny one would become."""
    limits = torch.finfo(dtype)
    return scales.abs().clamp_min(limits.tiny * limits.eps).copysign(scales).to(dtype)


@dataclass(frozen=True)
class Quantizer:
    """Which tensors the options round, and how."""

    options: "ExportOptions"
    importance: Mapping[str, Tensor]  # by weight: its input's mean square; empty unless --weights

    def for_matrix(self, shape: Sequence[int], head: bool) -> Scheme | None:
        rows, width = shape
        # A head for a few letters is too small to gain from rounding, and every logit pays for it.
        if self.options.weights is None or (head and rows < 4 * width):
            return None
        bits = BITS[self.options.weights]
        if self.options.target == "onnxruntime":
            return Scheme(bits, _BLOCK, signed_scales=True)
        # TensorRT fuses int8 into its product only with one scale for each row, and int4 by blocks.
        return Scheme(bits, width if bits == 8 else _BLOCK)

    def for_table(self, width: int) -> Scheme | None:
        """One scale for each row, so that reading a row touches nothing else."""
        bits = BITS.get(self.options.tables or "")
        return Scheme(bits, width + width % (8 // bits)) if bits else None


def balanced(
    options: "ExportOptions",
    layers: int,
    tensors: Mapping[str, Tensor],
    importance: Mapping[str, Tensor],
) -> tuple[dict[str, Tensor], Quantizer]:
    """The same function, with large inputs scaled down and the weights that read them scaled up.

    Those weights then get finer steps, and the inputs no longer swamp their block's rounding.
    """
    weights, sizes = dict(tensors), dict(importance)
    for layer in range(layers if importance else 0):
        for producer, readers in _FEEDS.items():
            source, *names = (f"layers.{layer}.{module}.weight" for module in (producer, *readers))
            size = sizes[names[0]].double()
            # Rounded coarsely, so that every machine gets the same factors.
            factors = ((size / size.median()) ** _BALANCE).bfloat16().float()
            weights[source] = (weights[source].float().t() / factors).t()
            for name in names:
                weights[name], sizes[name] = weights[name] * factors, size / factors**2
    return weights, Quantizer(options, sizes)
