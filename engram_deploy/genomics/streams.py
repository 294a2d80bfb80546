"""Opening an input file or standard input, plain or gzipped, as a stream of bytes."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from engram_deploy.bundle import PathLike, user_path
from engram_deploy.errors import InputError

STANDARD_INPUT = "-"
_GZIP_MAGIC = b"\x1f\x8b"
# Each block of a bgzip file is a whole gzip file, so only its empty last block shows its end.
_BGZIP_END = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_BGZIP_FIELD = slice(12, 16)


def input_name(path: PathLike) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def input_size(path: PathLike) -> int | None:
    """None for a pipe."""
    file = user_path(path)
    return file.stat().st_size if path != STANDARD_INPUT and file.is_file() else None


@contextmanager
def open_input(
    path: PathLike, advance: Callable[[float], None] = lambda size: None
) -> Iterator[Any]:
    """`advance` is told how many of the file's bytes have been read."""
    try:
        if path == STANDARD_INPUT and sys.stdin is None:
            raise OSError("it is closed")
        piped = path == STANDARD_INPUT
        with nullcontext(sys.stdin.buffer) if piped else user_path(path).open("rb") as file:
            source = _Source(file, advance)
            if source.is_bgzip and not piped and file.seekable():  # now, and not hours later
                file.seek(max(0, file.seek(0, io.SEEK_END) - len(_BGZIP_END)))
                _check_bgzip_end(file.read())
                file.seek(len(source.start))
            raw = io.BufferedReader(source)
            yield gzip.GzipFile(fileobj=raw) if source.start[:2] == _GZIP_MAGIC else raw
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {input_name(path)}: {reason}.") from None


class _Source(io.RawIOBase):
    """Remembers how a stream starts and how it ends, since a pipe cannot be read twice."""

    def __init__(self, file: Any, advance: Callable[[float], None]) -> None:
        self._file, self._advance = file, advance
        self.start = self._unread = file.read(_BGZIP_FIELD.stop)
        self._end = b""
        self.is_bgzip = all(
            self.start[part] == _BGZIP_END[part] for part in (slice(4), _BGZIP_FIELD)
        )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._file.read1(len(buffer))
        self._unread = self._unread[len(data) :]
        self._end = (self._end + data[-len(_BGZIP_END) :])[-len(_BGZIP_END) :]
        if self.is_bgzip and not data:
            _check_bgzip_end(self._end)
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)


def _check_bgzip_end(end: bytes) -> None:
    if end != _BGZIP_END:
        raise EOFError("it is a bgzip file that was cut short, since its end marker is missing")


def read_text(path: PathLike, most: int) -> str:
    """Up to `most` characters."""
    problem = f"Cannot read {input_name(path)} as UTF-8 text"
    try:
        with open_input(path) as file:
            text = io.TextIOWrapper(file, "utf-8-sig").read(most)
    except UnicodeDecodeError as error:
        raise InputError(f"{problem}: {error}.") from None
    if "\0" in text:
        raise InputError(f"{problem}: it holds NUL characters.")
    return text
