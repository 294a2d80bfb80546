"""Scoring variants against a reference genome."""

import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.errors import InputError
from engram_deploy.genomics.alleles import Allele, read_alleles
from engram_deploy.genomics.comparisons import Change, Comparison
from engram_deploy.genomics.reference import Reference, open_reference
from engram_deploy.genomics.runners import Runner, in_order, run_tasks, task_groups
from engram_deploy.genomics.scoring import is_masked
from engram_deploy.genomics.streams import STANDARD_INPUT, input_size
from engram_deploy.genomics.tokens import MAX_TOKENIZED_LETTERS
from engram_deploy.genomics.windows import framed, room
from engram_deploy.progress import progress
from engram_deploy.runtimes.batching import LogProbabilities, Row
from engram_deploy.runtimes.inputs import whole_number
from engram_deploy.runtimes.text.codec import UNKNOWN

DEFAULT_WINDOW = 512
_CPU_BASES = 1 << 15  # scored together, so that the bar keeps moving
_SITE = attrgetter("chrom", "pos", "ref")
_BASES = re.compile("[ACGTU]+")
_NOT_A_NUCLEOTIDE = re.compile("[^ACGTURYKMSWBDHVNX*.-]")
_COMPLEMENTS = {
    is_rna: str.maketrans("ACGTURYKMBDHV", f"{'U' if is_rna else 'T'}GCAAYRMKVHDB")
    for is_rna in (False, True)
}


@dataclass(frozen=True)
class VariantScore:
    """What `variants` yields for one alternative allele.

    Attributes:
        chrom: The contig's name.
        pos: The position, counted from 1.
        ref: The reference allele.
        alt: The alternative allele.
        score: Below 0 where the model prefers the reference. None if it cannot be scored.
        reason: Why there is no score, or None if there is one.
    """

    chrom: str
    pos: int
    ref: str
    alt: str
    score: float | None
    reason: str | None


def variants(
    model: Runner, vcf: PathLike, reference: PathLike, *, window: int | None = None
) -> Iterator[VariantScore]:
    """Scores each alternative allele against the reference allele.

    A masked model gives logit(alt) - logit(ref) at the masked site. A causal one gives
    log-likelihood(alt window) - log-likelihood(ref window). The score is the mean over both
    strands. It needs the `genomics` extra. See docs/genomes.md#variants.

    Args:
        model: As in `score`.
        vcf: A VCF file, or a table of chrom, pos, ref and alt. It may be gzipped, or "-" for
            standard input.
        reference: The reference genome's FASTA file.
        window: How many bases the model sees, centred on the variant. It defaults to 512, or to
            what the context holds if that is less.

    Yields:
        A `VariantScore` for each alternative allele, in the file's order.

    Raises:
        InputError: The model cannot score or an option is invalid, or, during the iteration, a file
            is invalid or a variant contradicts the reference.

    Example:
        with ed.load("bundle") as model:
            for result in ed.variants(model, "sites.vcf", "genome.fasta", window=128):
                print(result.chrom, result.pos, result.alt, result.score)
    """
    scorer = _Scorer(model, window)
    if vcf == reference == STANDARD_INPUT:
        raise InputError("Only one of the variants and the reference can be standard input.")

    def scores() -> Iterator[VariantScore]:
        with open_reference(reference) as genome:
            total = None
            if input_size(vcf) is not None:  # a fault shows now, and not hours later
                with progress("Checking the variants against the reference"):
                    total = 0
                    for _, own in groupby(read_alleles(vcf), _SITE):
                        first, *others = own
                        _check(first, genome)
                        total += 1 + len(others)
            unscored = 0
            with progress("Scoring", total) as advance:
                for results in scorer.scores(read_alleles(vcf), genome):
                    unscored += sum(result.score is None for result in results)
                    advance(len(results))
                    yield from results
        if unscored:
            warnings.warn(f"{unscored:,} alleles have no score. Each row says why.", stacklevel=2)

    return scores()


def _check(allele: Allele, genome: Reference) -> int:
    """Returns the contig's length."""
    length, start = genome.length(allele.chrom, allele.place), allele.pos - 1
    where = f"{allele.chrom[:80]}:{allele.pos}"
    if start < 0 or start + len(allele.ref) > length:
        raise InputError(
            f"{allele.place}: {where} is outside the contig, whose positions are 1 to {length:,}. "
            "Is this the reference that the variants were called against?"
        )
    found = genome.bases(allele.chrom, start, start + len(allele.ref))
    # VCF writes N for any base that is not one of the four, and a table `-` for an insertion's.
    given = allele.ref.upper()
    if given != found and given not in (re.sub("[^ACGT]", "N", found), "-"):
        raise InputError(
            f"{allele.place}: REF at {where} is {allele.ref[:40]}, but {genome.name} has "
            f"{found[:40]}. Check the assembly, and that positions count from 1."
        )
    return length


class _Unscorable(Exception):
    """Its message is the reason."""


class _Strand(NamedTuple):
    """A site's window on one strand."""

    before: str
    ref: str
    after: str
    ids: np.ndarray
    is_letterwise: bool  # each base is a token, so an allele changes only its own


# Each allele with the reason why it has no score, and which alleles each comparison is of.
_Task = tuple[list[Allele], dict[int, str], list[tuple[Comparison, list[int]]]]


class _Scorer:
    def __init__(self, model: Runner, window: int | None) -> None:
        self._model, self._masks, self._codec = model, is_masked(model), model.text_codec()
        size = min(DEFAULT_WINDOW, room(model, None)) if window is None else window
        self.size = whole_number(size, "window", 1, MAX_TOKENIZED_LETTERS)
        self._mask_id = model.bundle.manifest.model.head.mask_id
        self._allele_ids = lru_cache(64)(self._codec.letter_ids)

    def scores(self, alleles: Iterable[Allele], genome: Reference) -> Iterator[list[VariantScore]]:
        groups = task_groups(self._model, alleles, lambda _: self.size, _CPU_BASES)
        tasks = (self._task(group, genome) for group in groups)
        for (group, reasons, comparisons), found in run_tasks(
            self._model, tasks, LogProbabilities()
        ):
            results, means = in_order(found), [0.0] * len(group)
            for comparison, indices in comparisons:
                for index, difference in zip(indices, comparison.differences(results), strict=True):
                    means[index] += difference / 2
            yield [
                VariantScore(
                    a.chrom, a.pos, a.ref, a.alt, None if i in reasons else mean, reasons.get(i)
                )
                for i, (a, mean) in enumerate(zip(group, means, strict=True))
            ]

    def _task(self, alleles: list[Allele], genome: Reference) -> tuple[_Task, list[Row]]:
        """The alleles of a site share its windows, which are read and tokenised once."""
        sites: dict[object, list[int]] = {}
        for index, allele in enumerate(alleles):
            sites.setdefault(_SITE(allele), []).append(index)
        reasons: dict[int, str] = {}
        comparisons: list[tuple[Comparison, list[int]]] = []
        for indices in sites.values():
            length, changed = _check(alleles[indices[0]], genome), {}
            strands: list[_Strand] = []
            for index in indices:
                try:
                    alt = self._checked_alt(alleles[index])
                    strands = strands or self._strands(alleles[index], genome, length)
                    forward, backward = strands
                    table = _COMPLEMENTS["U" in forward.before + forward.ref + forward.after]
                    changed[index] = (
                        self._changed(forward, alt),
                        self._changed(backward, alt.translate(table)[::-1]),
                    )
                except _Unscorable as reason:
                    reasons[index] = str(reason)
            for strand, own in zip(strands, zip(*changed.values(), strict=True), strict=False):
                comparisons.append((Comparison(strand.ids, own, self._mask_id), list(changed)))
        rows = [row for comparison, _ in comparisons for row in comparison.rows]
        return (alleles, reasons, comparisons), rows

    def _checked_alt(self, allele: Allele) -> str:
        ref, alt = allele.ref.upper(), allele.alt.upper()
        for label, letters in ("ALT", alt), ("REF", ref):
            if not _BASES.fullmatch(letters):
                raise _Unscorable(f"{label} is not a sequence of known bases")
        if self._masks and len(ref) != len(alt):
            raise _Unscorable("a masked model cannot score an insertion or a deletion")
        if len(ref) > self.size - self.size // 2 or len(alt) > MAX_TOKENIZED_LETTERS:
            raise _Unscorable("the allele reaches past the window")
        return alt

    def _strands(self, allele: Allele, genome: Reference, length: int) -> list[_Strand]:
        first, ref = allele.pos - 1 - self.size // 2, allele.ref.upper()
        start, end = max(0, first), min(length, first + self.size)
        bases, offset = genome.bases(allele.chrom, start, end), allele.pos - 1 - start
        if stray := _NOT_A_NUCLEOTIDE.search(bases):
            raise InputError(
                f"{genome.name} has {stray[0]!a} at {allele.chrom}:{start + stray.start() + 1}, "
                "which is no nucleotide."
            )
        forward = bases[:offset], ref, bases[offset + len(ref) :]
        table = _COMPLEMENTS["U" in bases]
        backward = (part.translate(table)[::-1] for part in forward[::-1])
        return [self._strand(*forward), self._strand(*backward)]

    def _strand(self, before: str, ref: str, after: str) -> _Strand:
        letters = self._codec.letter_ids(before + ref + after)
        ids = self._ids(before, ref, after) if letters is None else framed(self._codec, letters)
        if len(ids) > self._model.max_length:
            raise InputError(
                f"A window of {self.size:,} bases is {len(ids):,} tokens, but the context "
                f"holds {self._model.max_length:,}. Lower --window."
            )
        return _Strand(before, ref, after, ids, letters is not None)

    def _changed(self, strand: _Strand, alt: str) -> Change:
        original = strand.ids
        if strand.is_letterwise and (own := self._allele_ids(alt)) is not None:
            start = len(self._codec.start_ids) + len(strand.before)
            ids = np.concatenate([original[:start], own, original[start + len(strand.ref) :]])
        else:
            ids = self._ids(strand.before, alt, strand.after)
        if len(ids) > self._model.max_length:
            raise _Unscorable("with ALT the window is longer than the context; lower --window")
        shortest = min(len(ids), len(original))
        (places,) = (original[:shortest] != ids[:shortest]).nonzero()
        if self._masks and (len(original) != len(ids) or len(places) > 1):
            raise _Unscorable("a masked model cannot score a change of more than one token")
        return Change(ids, places.item(0) if len(places) else shortest)

    def _ids(self, before: str, allele: str, after: str) -> np.ndarray:
        """Of the stretch that holds the allele, between any letters that have no token."""
        text, codec = before + allele + after, self._codec
        tokens = codec.substituted(text) if self._masks else codec.tokens(text)
        is_before = tokens.spans[:, 1] <= len(before)
        is_after = tokens.spans[:, 0] >= len(before) + len(allele)
        if {UNKNOWN, codec.unknown_id} & set(tokens.ids[~is_before & ~is_after].tolist()):
            raise _Unscorable("the model has no token for the bases at this site")
        gaps = np.flatnonzero(tokens.ids == UNKNOWN)
        start = gaps[is_before[gaps]].max(initial=-1) + 1
        return framed(codec, tokens.ids[start : gaps[is_after[gaps]].min(initial=len(tokens))])
