"""Which operators each runtime gets. The model's structure is written once, elsewhere."""

from dataclasses import dataclass

from engram_deploy.exporters.attention import Attention, FusedAttention
from engram_deploy.exporters.hashing import Hash, int64_hash
from engram_deploy.exporters.operators import FusedOperators, StandardOperators
from engram_deploy.manifest import GRAPH_FILE, ExportOptions


@dataclass(frozen=True)
class Dialect:
    operators: type[StandardOperators]
    attention: type[Attention]
    hash: Hash
    capacity: int | None = None  # the state's length, for a runtime that needs it fixed


def dialects(options: ExportOptions) -> dict[str, Dialect]:
    """The graphs that a bundle needs, by file name."""
    return {GRAPH_FILE: Dialect(FusedOperators, FusedAttention, int64_hash)}
