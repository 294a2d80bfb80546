"""Writing a bundle or a file out of sight, and moving it in only when it is whole."""

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from engram_deploy.bundle.files import read_manifest_fields
from engram_deploy.bundle.manifest import (
    BUNDLE_FILES,
    ENGINE_FILES,
    ENGINES_FOLDER,
    MANIFEST_FILE,
    WEIGHTS_FILE,
)
from engram_deploy.bundle.replacement import (
    LOCK_FILE,
    NEXT_FOLDER,
    copy_permissions,
    held_still,
    replace_bundle,
)
from engram_deploy.errors import BundleError, ExportError, listing

_NOT_THE_USERS = {".DS_Store", "Thumbs.db", "lost+found", NEXT_FOLDER, LOCK_FILE}
_SCRATCH, _LOCK, _CLAIMED = ".partial-", "lock", "claimed"


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder whose files become `destination` if the block ends with no error."""
    try:
        if destination.exists():
            with _replaceable(destination):  # a refusal should come before the work
                pass
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(destination) as scratch:
            (folder := scratch / "bundle").mkdir()
            yield folder
            for file in folder.iterdir():
                _sync(file)
            if not destination.exists():
                with suppress(OSError):  # another export may get there first
                    folder.rename(destination)
            if folder.exists():
                with _replaceable(destination):
                    for file in folder.iterdir():
                        _inherit(file, destination / file.name, destination / WEIGHTS_FILE)
                    replace_bundle(folder, destination)
    except OSError as error:
        raise ExportError(f"Cannot write {destination}: {error}") from error


@contextmanager
def staged_file(destination: Path, like: Path | None = None) -> Iterator[Path]:
    """Yields a path whose file becomes `destination` if the block ends with no error.

    It gets the permissions of the file that it replaces or, if there is none, those of `like`.
    """
    with _scratch(destination) as scratch:
        yield (file := scratch / "file")
        _sync(file)
        _inherit(file, destination, like or destination)
        file.replace(destination)


@contextmanager
def _replaceable(destination: Path) -> Iterator[None]:
    """Checks a folder that export may replace, and keeps it as it was found for the block."""
    if destination.exists() and not destination.is_dir():
        raise ExportError(f"{destination} is a file. A bundle is a folder: choose another path.")
    with held_still(destination):
        _refuse_foreign_files(destination)
        yield


def _refuse_foreign_files(destination: Path) -> None:
    if not (entries := _entries(destination)):
        return
    try:
        listed = read_manifest_fields(destination).get("files")
    except BundleError:
        raise ExportError(
            f"{destination} exists and is not a bundle, so export will not replace it. "
            "Choose a new or empty folder."
        ) from None
    own = {
        MANIFEST_FILE,
        *(name for name in BUNDLE_FILES if isinstance(listed, dict) and name in listed),
    }
    if (engines := destination / ENGINES_FOLDER).is_dir():
        own.add(ENGINES_FOLDER)
        entries |= {f"{ENGINES_FOLDER}/{name}" for name in _entries(engines) - set(ENGINE_FILES)}
    if foreign := sorted(entries - own):
        raise ExportError(
            f"The bundle {destination} holds files that are not part of it, and that may belong "
            f"to the model it has now: {listing(foreign)}. Move them, or choose another folder."
        )


def _entries(folder: Path) -> set[str]:
    names = {path.name for path in folder.iterdir() if not path.match(f".*{_SCRATCH}*")}
    return names - _NOT_THE_USERS


@contextmanager
def _scratch(destination: Path) -> Iterator[Path]:
    """A private folder on the file system of `destination`, locked for as long as it is in use."""
    prefix = f".{destination.name[:50]}{_SCRATCH}"
    folder = beside = destination.with_name(prefix + secrets.token_hex(8))
    _remove_abandoned(destination.parent, prefix)
    try:
        if destination.is_dir():
            _remove_abandoned(destination, prefix)
            (folder := destination / beside.name).mkdir(0o700)
            # This fails for a mount point, and where the parent is not writable.
            with suppress(OSError):
                folder = folder.rename(beside)
        else:
            folder.mkdir(0o700)
        with FileLock(folder / _LOCK):
            # The lock's file appears before it is locked, so only this shows that it once was.
            (folder / _CLAIMED).touch()
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A killed process may have left gigabytes. Its lock ended with it, on whatever machine."""
    for folder in parent.glob(f"{glob.escape(prefix)}*"):
        if not folder.is_symlink() and (folder / _CLAIMED).is_file():
            with suppress(OSError), FileLock(folder / _LOCK, blocking=False):
                shutil.rmtree(folder, ignore_errors=True)


def _sync(file: Path) -> None:
    """The new file must be on disk before the old one goes, or a power cut loses both."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _inherit(file: Path, *earlier: Path) -> None:
    """Gives `file` the permissions of the first of `earlier` that is there."""
    for model in filter(Path.is_file, earlier):
        with suppress(FileNotFoundError):  # an export may delete an engine at any moment
            copy_permissions(model, file)
            return
