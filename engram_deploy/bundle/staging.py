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
    NEXT_FOLDER,
    copy_permissions,
    finish_replacement,
    replace_bundle,
)
from engram_deploy.errors import BundleError, ExportError, listing

_NOT_THE_USERS = {".DS_Store", "Thumbs.db", "lost+found", NEXT_FOLDER}
_SCRATCH, _LOCK = ".partial-", "lock"


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields an empty folder whose files become `destination` if the block ends with no error."""
    try:
        _check_replaceable(destination)
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _scratch(destination) as scratch:
            (folder := scratch / "bundle").mkdir()
            yield folder
            _check_replaceable(destination)  # an export can take minutes
            for file in folder.iterdir():
                _prepare(file, destination / file.name, destination / WEIGHTS_FILE)
            if not destination.exists():
                with suppress(OSError):  # another export may get there first
                    folder.rename(destination)
            if folder.exists():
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
        _prepare(file, destination, like or destination)
        file.replace(destination)


def _check_replaceable(destination: Path) -> None:
    if not destination.exists():
        return
    if not destination.is_dir():
        raise ExportError(f"{destination} is a file. A bundle is a folder: choose another path.")
    finish_replacement(destination)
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
    scratches = {path.name for path in folder.glob(f".*{_SCRATCH}*")}
    return {path.name for path in folder.iterdir()} - _NOT_THE_USERS - scratches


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
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A killed process may have left gigabytes. Its lock ended with it, on whatever machine."""
    for folder in parent.glob(f"{glob.escape(prefix)}*"):
        if not folder.is_symlink() and (folder / _LOCK).is_file():
            with suppress(OSError), FileLock(folder / _LOCK, blocking=False):
                shutil.rmtree(folder, ignore_errors=True)


def _prepare(file: Path, *earlier: Path) -> None:
    """The new file must be on disk before the old one goes, or a power cut loses both."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
    if model := next(filter(Path.is_file, earlier), None):
        copy_permissions(model, file)
