"""A made-up genome for the tests."""

import textwrap

import numpy as np

GENOME = {
    name: "".join(np.random.default_rng(size).choice(list("ACGT"), size))
    for name, size in [("chr1", 300), ("chrM", 1500)]
}
VCF_HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n"


def write_fasta(path, records):
    lines = (f">{name}\n{textwrap.fill(letters, 60)}\n" for name, letters in records.items())
    path.write_text("".join(lines), "utf-8")
    return path


def reverse_complement(bases):
    return "".join({"A": "T", "C": "G", "G": "C", "T": "A"}.get(base, base) for base in bases[::-1])
