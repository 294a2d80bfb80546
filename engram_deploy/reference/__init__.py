"""The plain, trainable PyTorch model that every export is judged against."""

from engram_deploy.reference.backbone import Transformer, randomize, rope_angles
from engram_deploy.reference.engram import Engram, NgramHash
from engram_deploy.reference.past import Past

__all__ = ["Engram", "NgramHash", "Past", "Transformer", "randomize", "rope_angles"]
