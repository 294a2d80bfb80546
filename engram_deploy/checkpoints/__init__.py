"""A user's files, hub id or live module, read into a spec and checked tensors."""

from engram_deploy.checkpoints.checkpoint import Checkpoint, row_chunks, torch_type
from engram_deploy.checkpoints.native import spec_from_config
from engram_deploy.checkpoints.sources import ConfigLike, Source, read_checkpoint

__all__ = [
    "Checkpoint",
    "ConfigLike",
    "Source",
    "read_checkpoint",
    "row_chunks",
    "spec_from_config",
    "torch_type",
]
