"""Log-likelihoods of the records in a FASTA file."""

from engram_deploy.scoring.records import Score, score

__all__ = ["Score", "score"]
