"""Reading parts of a reference genome through an index, with pysam."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from engram_deploy.bundle import PathLike, user_path
from engram_deploy.errors import InputError, listing, pip_install
from engram_deploy.genomics.fasta import read_fasta
from engram_deploy.genomics.streams import input_name, input_size
from engram_deploy.progress import progress


class Reference:
    def __init__(self, file: Any, name: str) -> None:
        self._file, self.name = file, name
        self._lengths: dict[str, int] = dict(zip(file.references, file.lengths, strict=True))

    def length(self, contig: str, place: str) -> int:
        """`place` says where the name comes from."""
        if contig in self._lengths:
            return self._lengths[contig]
        alike = [name for name in self._lengths if _plain(name) == _plain(contig)]
        has = f"calls it {alike[0]!r}" if alike else f"has {listing(map(repr, self._lengths))}"
        raise InputError(
            f"{place}: there is no contig {contig[:80]!r} in {self.name}, which {has}. "
            "Use one naming in both files."
        )

    def bases(self, contig: str, start: int, end: int) -> str:
        """In upper case, counted from 0."""
        try:
            letters = self._file.fetch(contig, start, end).upper()
        except (OSError, ValueError):
            letters = ""
        if len(letters) != end - start or ">" in letters:
            raise InputError(f"{self.name} does not match its index. Delete {self.name}.fai.")
        return letters


@contextmanager
def open_reference(path: PathLike) -> Iterator[Reference]:
    """A file with no current index is indexed as a temporary copy, so nothing is left beside it."""
    try:
        import pysam
    except ImportError:
        raise InputError(f"A reference needs pysam. Run `{pip_install('genomics')}`.") from None
    file = user_path(path).absolute()  # htslib would take some relative names for URLs
    with ExitStack() as stack:
        stack.callback(pysam.set_verbosity, pysam.set_verbosity(0))  # what it logs is raised too
        if not _has_index(file):
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "reference.fasta")
            _write_indexed_copy(path, file)
        try:
            opened = stack.enter_context(pysam.FastaFile(str(file)))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path} with its index: {error}.") from None
        yield Reference(opened, input_name(path))


def _has_index(file: Path) -> bool:
    """An index that is older than its file would give other bases, without a word."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        is_compressed = opened.read(2) == b"\x1f\x8b"
    indexes = [Path(f"{file}.{kind}") for kind in ["fai"] + ["gzi"] * is_compressed]
    return all(i.is_file() and i.stat().st_mtime >= file.stat().st_mtime for i in indexes)


def _write_indexed_copy(source: PathLike, copy: Path) -> None:
    """Each record becomes one line. A line of a `.fai` is: name, bases, offset, and line sizes."""
    title = "Indexing the reference (`samtools faidx` would save this step)"
    names: set[str] = set()
    with (
        progress(title, input_size(source)) as advance,
        copy.open("wb") as letters,
        Path(f"{copy}.fai").open("w", encoding="utf-8", newline="\n") as index,
    ):
        for record in read_fasta(source, advance):
            if record.name in names:
                raise InputError(f"{input_name(source)} has two contigs named {record.name!r:.80}.")
            names.add(record.name)
            letters.write(f">{record.name}\n".encode())
            start = letters.tell()
            letters.writelines(piece.encode("ascii", "replace") for piece in record.pieces)
            size = letters.tell() - start
            letters.write(b"\n")
            index.write(f"{record.name}\t{size}\t{start}\t{size}\t{size + 1}\n")


def _plain(contig: str) -> str:
    name = contig.lower().removeprefix("chr")
    return "m" if name == "mt" else name
