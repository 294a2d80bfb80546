"""Which operators each runtime gets. The model's structure is written once, elsewhere."""

from dataclasses import dataclass, replace
from typing import Literal

from engram_deploy.bundle.manifest import (
    CUDA_GRAPH_FILE,
    GRAPH_FILE,
    PORTABLE_GRAPH_FILE,
    ExportOptions,
)
from engram_deploy.exporters.lowering.attention import Attention, FusedAttention
from engram_deploy.exporters.lowering.hashing import Hash, int64_hash, plugin_hash
from engram_deploy.exporters.lowering.limb_hash import limb_hash
from engram_deploy.exporters.lowering.masked_attention import MatMulAttention, OperatorAttention
from engram_deploy.exporters.lowering.operators import (
    CudaOperators,
    FusedOperators,
    StandardOperators,
)


@dataclass(frozen=True)
class Dialect:
    runtime: Literal["cpu", "cuda", "tensorrt"]
    operators: type[StandardOperators]
    attention: type[Attention]
    hash: Hash
    capacity: int | None = None  # the state's length, for a runtime that needs it fixed
    branching: bool = False  # a step of one token a row takes a shorter way through the graph
    half_stream: bool = False  # the residual stream and its norms are not kept in fp32

    @property
    def top_logits(self) -> bool:
        return self.runtime != "cpu"


def dialects(options: ExportOptions) -> dict[str, Dialect]:
    """The graphs that a bundle needs, by file name. They share one file of weights."""
    wide = options.precision == "fp32"
    cuda = Dialect(
        "cuda",
        CudaOperators,
        MatMulAttention if wide else FusedAttention,  # CUDA has no fused kernel for fp32
        int64_hash,
        branching=not wide,
        # It saves four casts a block. CUDA's norms add up their squares in fp32 regardless, and
        # bf16 has too few digits for the stream.
        half_stream=options.precision == "fp16",
    )
    if options.target == "onnxruntime":
        cpu = Dialect("cpu", FusedOperators, FusedAttention, int64_hash)
        return {GRAPH_FILE: cpu, CUDA_GRAPH_FILE: cuda}
    tensorrt = Dialect(
        "tensorrt",
        StandardOperators,
        MatMulAttention if wide else OperatorAttention,
        limb_hash,
        capacity=options.capacity,
    )
    if options.hash != "plugin":
        return {GRAPH_FILE: tensorrt, CUDA_GRAPH_FILE: cuda}
    return {
        GRAPH_FILE: replace(tensorrt, hash=plugin_hash),
        PORTABLE_GRAPH_FILE: replace(tensorrt, hash=int64_hash),
        CUDA_GRAPH_FILE: cuda,
    }
