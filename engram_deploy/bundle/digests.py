"""Digests of a bundle's files and of its manifest. A file that is unchanged is read only once."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

from engram_deploy.bundle.manifest import DIGEST_FIELD, FileRecord
from engram_deploy.bundle.paths import user_cache

_SECOND = 10**9
_SMALL_FILE = 1 << 20  # quicker to read again than to keep a record of


class Stamp(NamedTuple):
    """Changes with every write. No program can set `changed` back, as `cp -p` does `modified`."""

    inode: int
    size: int
    modified: int
    changed: int


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def record_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return record_content(file)


def record_content(file: BufferedReader) -> FileRecord:
    file.seek(0)
    digest = hashlib.file_digest(file, "sha256")
    return FileRecord(size=file.tell(), sha256=digest.hexdigest())


def matches(path: Path, record: FileRecord) -> bool:
    """Reads the file, unless this user has found it right before and it has not changed since."""
    with path.open("rb") as file:
        start, status = time.time_ns(), os.fstat(file.fileno())
        if status.st_size <= _SMALL_FILE:
            return record_content(file) == record
        stamp = stamp_of(status)
        memo = user_cache("checked-files", f"{status.st_dev} {status.st_ino}")
        finding = f"{stamp} {record.sha256}".encode()
        with suppress(OSError):
            if memo.read_bytes() == finding:
                return True
        if record_content(file) != record:
            return False
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = _SECOND // 50 if stamp.changed % _SECOND else 2 * _SECOND
    if start - stamp.changed > tick:
        with suppress(OSError):  # with no cache folder, each load reads the file
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(finding)
    return True


def manifest_digest(fields: Mapping[str, Any]) -> str:
    """Of the values and not of the text, which a change of line endings would alter."""
    others = {name: value for name, value in fields.items() if name != DIGEST_FIELD}
    return hashlib.sha256(json.dumps(others, separators=(",", ":")).encode()).hexdigest()
