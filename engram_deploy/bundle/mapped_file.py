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
from pathlib import Path

from engram_deploy.bundle.digests import Stamp, record_content, stamp_of
from engram_deploy.bundle.manifest import FileRecord
from engram_deploy.errors import BundleError

if sys.platform == "linux":
    import fcntl

# One lease serves the steps of this long, since taking one for each costs a small model 7%.
_LEASE_SECONDS = 0.1
_WRITER_SECONDS = 0.2  # for a writer that has opened the file to make its first change


class _Lease:
    """Until it is dropped, Linux makes every writer wait. Only a file's owner can take one."""

    def __init__(self, descriptor: int) -> None:
        own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)  # each holds one lease
        try:
            # The holder is told of a writer by SIGIO, which would end it. SIGURG is ignored.
            fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            os.close(own)
            raise
        self.end = time.monotonic() + _LEASE_SECONDS
        weakref.finalize(self, _release, own)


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
        self._newest: Callable[[], _Lease | None] = lambda: None
        self._leases: weakref.WeakSet[_Lease] = weakref.WeakSet()
        self.close = weakref.finalize(self, self._file.close)

    def read_by[Result](self, action: Callable[[], Result]) -> Result:
        """Runs `action`, and raises BundleError unless all that it read was the original."""
        lease = self._newest()
        try:
            if lease is not None and time.monotonic() < lease.end:
                return action()
            lease = None  # a writer may be waiting for it
            lease = self._take_lease() if self._can_lease else None
            status = os.fstat(self._descriptor)
            if stamp_of(status) != self._stamp:
                self._recheck(status)
            if lease is not None:
                self._keep(lease)
            result = action()
            if lease is None and not _only_unlinked(status, os.fstat(self._descriptor)):
                raise self._overwritten()
            return result
        finally:
            del lease  # an error's traceback would keep it

    def _keep(self, lease: _Lease) -> None:
        """It lasts until both the timer and the steps that use it have dropped it."""
        timer = threading.Timer(_LEASE_SECONDS, list.clear, [[lease]])
        timer.daemon = True
        with suppress(RuntimeError):  # Python is exiting, and starts no more threads
            timer.start()
        self._newest = weakref.ref(lease)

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

    def _take_lease(self) -> _Lease | None:
        patience = time.monotonic() + _WRITER_SECONDS
        while time.monotonic() < patience:
            try:
                self._leases.add(lease := _Lease(self._descriptor))
                return lease
            except BlockingIOError:  # a writer has the file open
                if stamp_of(os.fstat(self._descriptor)) != self._stamp:
                    return None
                if self._leases:  # it is still waiting for another thread's step
                    patience = time.monotonic() + _WRITER_SECONDS
                time.sleep(0.01)
            except OSError:
                break
        self._can_lease = False
        return None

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


def _release(descriptor: int) -> None:
    """Closing alone would not do, if a forked process has the descriptor too."""
    with suppress(OSError):  # the kernel ends a lease that has delayed a writer too long
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    os.close(descriptor)
