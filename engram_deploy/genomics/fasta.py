"""Reading FASTA in pieces. The usual readers hold a whole record, and a chromosome is 250 MB."""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from engram_deploy.bundle import PathLike
from engram_deploy.errors import InputError
from engram_deploy.genomics.streams import input_name, open_input

MAX_HEADER = 1 << 20
_PIECE = 1 << 12
_STRAY_BYTE = re.compile("[\0\udc80-\udcff]")


@dataclass(slots=True)
class Record:
    name: str  # the header's first word
    lines: Iterator[str]  # a long one comes in parts; read them before the next record

    @property
    def pieces(self) -> Iterator[str]:
        """Its letters, without white space."""
        return ("".join(line.split()) for line in self.lines)


def read_fasta(
    path: PathLike, advance: Callable[[float], None] = lambda size: None
) -> Iterator[Record]:
    """`-` is standard input. `advance` is told how many of the file's bytes have been read."""
    for (_, name), entries in groupby(_entries(path, advance), key=itemgetter(0)):
        yield Record(name, map(itemgetter(1), entries))


def _entries(
    path: PathLike, advance: Callable[[float], None]
) -> Iterator[tuple[tuple[int, str], str]]:
    """A record's number and name, with each line of it."""
    with open_input(path, advance) as content:
        # A description may be in any encoding. Anywhere else, a stray byte is refused.
        yield from _parse(io.TextIOWrapper(content, "utf-8", "surrogateescape"), input_name(path))


def _parse(text: io.TextIOWrapper, path: str) -> Iterator[tuple[tuple[int, str], str]]:
    record, line, at_start = None, 0, True
    while piece := text.readline(_PIECE):
        line += at_start
        # Files joined with `cat` keep their byte-order marks.
        body = piece.lstrip("\ufeff \t") if at_start else piece
        if at_start and body.startswith(">"):
            if not piece.endswith("\n"):
                body += text.readline(MAX_HEADER)
            record = line, _name(body, f"{path}, line {line:,}")
            yield record, ""
            continue
        at_start = piece.endswith("\n")
        if letters := body.strip():
            if record is None:
                raise InputError(
                    f"{path} is not FASTA in UTF-8 or ASCII: line {line:,} should be a header, "
                    f"such as '>name', and starts with {letters[:20]!a}."
                )
            yield record, letters
    if record is None:
        raise InputError(f"{path} is empty: it holds no FASTA record.")


def _name(header: str, place: str) -> str:
    words = header[1:].split(maxsplit=1)
    if len(header) > MAX_HEADER:
        raise InputError(f"{place}: the header is over {MAX_HEADER:,} characters long.")
    if not words:
        raise InputError(f"{place}: the header has no name after its '>'.")
    if _STRAY_BYTE.search(words[0]):
        raise InputError(
            f"{place}: the name {words[0][:40]!a} is not UTF-8. Save the file as UTF-8."
        )
    return words[0]
