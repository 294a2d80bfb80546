"""Putting a new bundle in the place of an old one, so that a kill at any moment loses neither.

One rename makes the new files a hidden folder inside the bundle, and that is the commit. They
then move up one by one, and whoever finds that folder finishes the move. The bundle's own folder
stays, with its permissions, so it may be a mount point.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engram_deploy.bundle.manifest import BUNDLE_FILES, ENGINE_FILES, ENGINES_FOLDER, MANIFEST_FILE

NEXT_FOLDER = ".next-bundle"
LOCK_FILE = ".next-bundle.lock"
_OBSOLETE = ".obsolete"


@contextmanager
def held_still(bundle: Path) -> Iterator[None]:
    """Finishes a killed move, and then lets nobody else move the bundle's files."""
    from filelock import FileLock

    with FileLock(bundle / LOCK_FILE, poll_interval=0.005):
        try:
            _finish(bundle)
            yield
        finally:
            # This comes last, and under the lock: a waiter sees that its file is gone, and retries.
            with suppress(OSError):
                (bundle / LOCK_FILE).unlink()


def replace_bundle(folder: Path, destination: Path) -> None:
    """`destination` must be held still, and `folder` must be on its file system."""
    obsolete = [name for name in BUNDLE_FILES if not (folder / name).exists()]
    (folder / _OBSOLETE).write_text(" ".join(obsolete))
    folder.rename(destination / NEXT_FOLDER)
    _finish(destination)


def finish_replacement(bundle: Path) -> None:
    """For readers, who take no lock and write nothing unless a move is under way."""
    if _is_pending(bundle):
        with held_still(bundle):
            pass


def _is_pending(bundle: Path) -> bool:
    pending = bundle / NEXT_FOLDER
    return pending.is_dir() and not pending.is_symlink()


def _finish(bundle: Path) -> None:
    if not _is_pending(bundle):
        return
    pending = bundle / NEXT_FOLDER
    if (pending / MANIFEST_FILE).exists():
        _move_up(pending, bundle)
    with suppress(OSError):  # the bundle is whole by now
        (pending / _OBSOLETE).unlink(missing_ok=True)
        pending.rmdir()


def _move_up(pending: Path, bundle: Path) -> None:
    """May be stopped anywhere, and run again."""
    new = [name for name in BUNDLE_FILES if (pending / name).exists()]
    obsolete = set((pending / _OBSOLETE).read_text().split()) & set(BUNDLE_FILES)
    # The graphs go first and come last, so that no other tool runs one on the other's weights.
    for name in [*obsolete, *(name for name in new if name.endswith(".onnx"))]:
        (bundle / name).unlink(missing_ok=True)
    engines = bundle / ENGINES_FOLDER
    if engines.is_dir() and not engines.is_symlink():
        for name in ENGINE_FILES:
            (engines / name).unlink(missing_ok=True)
        with suppress(OSError):
            engines.rmdir()
    for name in sorted(new, key=lambda name: (name == MANIFEST_FILE, name.endswith(".onnx"))):
        (pending / name).replace(bundle / name)


def copy_permissions(source: Path, file: Path) -> None:
    """Gives `file` the owner, mode and access list of `source`, or else permissions no wider."""
    status = source.stat()
    shutil.copystat(source, file)
    os.utime(file)
    for owner in (status.st_uid, -1) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(file, owner, status.st_gid)
            break
    if file.stat().st_gid != status.st_gid:
        file.chmod(status.st_mode & ~0o070)
