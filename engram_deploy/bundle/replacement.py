"""Putting a new bundle in the place of an old one, so that a kill at any moment loses neither.

One rename makes the new files a hidden folder inside the bundle, and that is the commit. They
then move up one by one, and whoever finds that folder finishes the move. The bundle's own folder
stays, with its permissions, so it may be a mount point.
"""

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from engram_deploy.bundle.manifest import BUNDLE_FILES, ENGINE_FILES, ENGINES_FOLDER, MANIFEST_FILE

NEXT_FOLDER = ".next-bundle"
_LOCK, _OBSOLETE = ".lock", ".obsolete"


def replace_bundle(folder: Path, destination: Path) -> None:
    """`folder` must be on the file system of `destination`."""
    obsolete = [name for name in BUNDLE_FILES if not (folder / name).exists()]
    (folder / _OBSOLETE).write_text(" ".join(obsolete))
    finish_replacement(destination)
    try:
        folder.rename(destination / NEXT_FOLDER)
    except OSError:  # another export has just got there first
        finish_replacement(destination)
        folder.rename(destination / NEXT_FOLDER)
    finish_replacement(destination)


def finish_replacement(bundle: Path) -> None:
    pending = bundle / NEXT_FOLDER
    if pending.is_symlink() or not pending.is_dir():
        return
    from filelock import FileLock

    with ExitStack() as held:
        try:
            held.enter_context(FileLock(pending / _LOCK, poll_interval=0.005))
        except FileNotFoundError:  # another process has finished it
            return
        if (pending / MANIFEST_FILE).exists():
            _move_up(pending, bundle)
        for name in _OBSOLETE, _LOCK:
            with suppress(OSError):
                (pending / name).unlink()
    with suppress(OSError):  # it may be the next export's by now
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
