"""Guarding a file that a loaded model reads through a memory map.

A program that overwrites such a file in place, as `cp` does, changes the model. Worse, it first
empties the file, and reading a mapped page that is no longer there kills the process.
"""

import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import TypeVar

from engram_deploy.bundle.digests import Stamp, record_content, stamp_of
from engram_deploy.bundle.manifest import FileRecord
from engram_deploy.errors import BundleError

if sys.platform == "linux":
    import fcntl

Result = TypeVar("Result")
_WRITER_SECONDS = 0.05  # for a writer that has just opened the file to make its first change


class MappedFile:
    """For any number of threads. It follows the file itself, whatever becomes of its name."""

    def __init__(self, path: Path, record: FileRecord) -> None:
        self._path, self._record, self._file = path, record, path.open("rb")
        self._descriptor = self._file.fileno()
        self._status = os.fstat(self._descriptor)
        self._stamp = stamp_of(self._status)
        self._spoilt: Stamp | None = None
        self._lock = threading.Lock()
        self._can_lease = sys.platform == "linux"
        self._idle: list[int] = []  # a descriptor holds one lease, so each reader needs its own
        self.close = weakref.finalize(self, _close, self._file, self._idle)

    def read_by(self, action: Callable[[], Result]) -> Result:
        """Runs `action`, and raises BundleError unless all that it read was the original."""
        lease = self._take_lease() if self._can_lease else None
        try:
            status = os.fstat(self._descriptor)
            if stamp_of(status) != self._stamp:
                self._recheck(status)
            result = action()
            if lease is None and not _only_unlinked(status, os.fstat(self._descriptor)):
                raise self._overwritten()
            return result
        finally:
            if lease is not None:
                with suppress(OSError):  # the kernel ends a lease that delays a writer too long
                    fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                self._idle.append(lease)

    def _recheck(self, status: os.stat_result) -> None:
        """`touch`, `chmod` and a copy of the same model change the stamp, and do no harm."""
        with self._lock:
            if (stamp := stamp_of(status)) != self._stamp and not (
                _only_unlinked(self._status, status)
                or (stamp != self._spoilt and record_content(self._file) == self._record)
            ):
                self._spoilt = stamp
                raise self._overwritten()
            self._status, self._stamp = status, stamp

    def _take_lease(self) -> int | None:
        """While a lease is held, Linux makes every writer wait. Only a file's owner gets one."""
        for pause in _WRITER_SECONDS, 0:
            descriptor = None
            try:
                descriptor = self._spare_descriptor()
                # The holder is told of a writer by SIGIO, which would end it. SIGURG is ignored.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                return descriptor
            except OSError as error:
                if descriptor is not None:
                    os.close(descriptor)
                if not isinstance(error, BlockingIOError):
                    break
                time.sleep(pause)
        # If nothing has changed, the cause is no writer: the file system gives no leases.
        self._can_lease = stamp_of(os.fstat(self._descriptor)) != self._stamp
        return None

    def _spare_descriptor(self) -> int:
        try:
            return self._idle.pop()
        except IndexError:
            return os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)

    def _overwritten(self) -> BundleError:
        return BundleError(
            f"{self._path} was overwritten while this model was using it. Load the bundle again. "
            "To replace a bundle that is in use, export to it, or move the new files into place."
        )


def _only_unlinked(before: os.stat_result, after: os.stat_result) -> bool:
    """Whether nothing has changed but, at most, the number of the file's names."""
    old, new = stamp_of(before), stamp_of(after)
    relinked = before.st_nlink != after.st_nlink
    return new == (old._replace(changed=new.changed) if relinked else old)


def _close(file: BufferedReader, descriptors: list[int]) -> None:
    file.close()
    while descriptors:
        os.close(descriptors.pop())
