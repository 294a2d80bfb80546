"""Reading variants from VCF, or from a table of chrom, pos, ref and alt."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice

from engram_deploy.bundle import PathLike
from engram_deploy.errors import InputError
from engram_deploy.genomics.streams import input_name, open_input

MAX_FIELDS = 1 << 23  # characters of a line that are read; a VCF's genotypes may go on past them
_COLUMNS = (
    {"chrom", "chr", "chromosome", "contig"},
    {"pos", "position"},
    {"ref", "reference", "ref_allele", "reference_allele"},
    {"alt", "alternate", "alternative", "alt_allele", "alternate_allele"},
)
_IN_TABLE, _IN_VCF = (0, 1, 2, 3), (0, 1, 3, 4)  # where those are in a file without a header
_DELIMITERS = "\t", ";", ",", " "
_LINES_ABOVE_HEADER = 20
# A spreadsheet may group a position's digits, or give it decimal zeros. "1,000" is a thousand.
_POSITION = re.compile(r"(\d{1,18}|\d{1,3}(?:[,'\s]\d{3}){1,5})(?:[.,]00?)?", re.ASCII)
_EXPONENT = re.compile(r"\d(?:\.(\d{1,18}))?([eE])\+?(\d\d?)", re.ASCII)


@dataclass(slots=True)
class Allele:
    chrom: str
    pos: int  # of the first base of `ref`, counted from 1
    ref: str
    alt: str
    place: str  # the file and line, for messages


def read_alleles(path: PathLike) -> Iterator[Allele]:
    """Each alternative allele, in order. `-` is standard input."""
    name = input_name(path)
    with open_input(path) as content:
        # A description may be in any encoding. Anywhere else, a stray byte is refused.
        lines = _lines(io.TextIOWrapper(content, "utf-8", "surrogateescape"), name)
        start = list(islice(lines, _LINES_ABOVE_HEADER))
        skipped, delimiter, columns = _layout(start, name)
        for number, line in chain(start[skipped:], lines):
            place, cells = f"{name}, line {number:,}", _cells(line, delimiter, max(columns))
            # Files joined with `cat` repeat their header.
            has_position = "".join(cells[columns[1] :][:1]).isdecimal()
            is_header = not has_position and _named_columns(cells) == columns
            if any(cells) and not (is_header or line.startswith("#")):
                yield from _alleles(cells, columns, place)


def _lines(text: io.TextIOWrapper, name: str) -> Iterator[tuple[int, str]]:
    """Without blank lines and a VCF's `##` lines."""
    number = 0
    while line := text.readline(MAX_FIELDS):
        number, rest = number + 1, line
        while len(rest) == MAX_FIELDS and not rest.endswith("\n"):
            rest = text.readline(MAX_FIELDS)
        if "\0" in line:
            raise InputError(
                f"{name} is not text in UTF-8 or ASCII. Save a table as CSV in UTF-8, and convert "
                "BCF with `bcftools view`."
            )
        line = line.lstrip("\ufeff ").rstrip("\n")
        if line.strip() and not line.lstrip('"').startswith("##"):
            yield number, line


def _layout(start: list[tuple[int, str]], name: str) -> tuple[int, str, tuple[int, ...]]:
    """How many of these lines precede the variants, the delimiter, and the four columns."""
    for index, (number, line) in enumerate(start):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            if columns := _named_columns(cells, f"{name}, line {number:,}"):
                return index + 1, delimiter, columns
    first = next((line for _, line in start if not line.startswith("#")), None)
    if first is None:
        raise InputError(f"{name} is empty: it holds no header and no variant.")
    for delimiter in _DELIMITERS:
        cells = _cells(first, delimiter)
        if len(cells) > 3 and re.match(r"\d", cells[1]):
            # In a VCF the third column is the ID, and with other columns there it could be REF.
            if not any(cells[4:]):
                return 0, delimiter, _IN_TABLE
            if len(cells) >= 8 and not re.fullmatch("[ACGTNacgtn]+", cells[2]):
                return 0, delimiter, _IN_VCF
    raise InputError(
        f"{name} is neither VCF nor a table with a header of chrom, pos, ref and alt. It starts "
        f"with {first[:40]!a}."
    )


def _cells(line: str, delimiter: str, last: int | None = None) -> list[str]:
    """Up to the column `last` at least."""
    if '"' not in line:
        cells = line.split(delimiter.strip(" ") or None, -1 if last is None else last + 1)
    else:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:  # a cell of over 128 kB, such as a VCF's INFO
            cells = line.split(delimiter)
    return [cell.strip() for cell in cells]


def _named_columns(cells: list[str], place: str | None = None) -> tuple[int, ...] | None:
    names = [cell[:40].lstrip("#").strip().lower().replace(" ", "_") for cell in cells]
    if names[:5] == ["chrom", "pos", "id", "ref", "alt"]:  # a sample may have any name
        return _IN_VCF
    found = [[i for i, name in enumerate(names) if name in column] for column in _COLUMNS]
    if not all(found):
        return None
    if place and (twice := next((places for places in found if len(places) > 1), None)):
        raise InputError(
            f"{place}: the columns {cells[twice[0]]!r} and {cells[twice[1]]!r} mean the same. "
            "Rename one."
        )
    return tuple(places[0] for places in found)


def _alleles(cells: list[str], columns: tuple[int, ...], place: str) -> Iterator[Allele]:
    values = [cells[column] if column < len(cells) else "" for column in columns]
    for label, value in zip(("chrom", "pos", "ref", "alt"), values, strict=True):
        if not value:
            raise InputError(f"{place}: {label} is missing.")
        if not value.isascii() and re.search("[\udc80-\udcff]", value):
            raise InputError(f"{place}: {value[:40]!a} is not UTF-8. Save the file as UTF-8.")
    chrom, pos, ref, alts = values
    position = _position(pos, place)
    for alt in alts.split(","):
        yield Allele(chrom, position, ref, alt.strip(), place)


def _position(text: str, place: str) -> int:
    if digits := _POSITION.fullmatch(re.sub("[\xa0\u202f]", " ", text)):
        return int(re.sub(r"\D", "", digits[1]))
    if (form := _EXPONENT.fullmatch(text)) and (number := Decimal(text)) == int(number):
        # R writes 1e+05 only where that is exact. A spreadsheet's 1.23E+08 has lost digits.
        if form[2] == "e" or len(form[1] or "") >= int(form[3]):
            return int(number)
        raise InputError(f"{place}: pos {text} has been rounded. Save it with all its digits.")
    raise InputError(f"{place}: pos must be a whole number, not {text[:40]!r}.")
