"""FASTA and VCF files in; scores, embeddings and predictions out."""
