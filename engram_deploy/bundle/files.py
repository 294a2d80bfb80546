"""A bundle on disk: opening it, and checking that it is whole."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from engram_deploy.bundle.digests import Stamp, manifest_digest, matches, stamp_of
from engram_deploy.bundle.manifest import (
    BUNDLE_FILES,
    DIGEST_FIELD,
    FORMAT,
    FORMAT_VERSION,
    GRAPH_FILE,
    MANIFEST_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Manifest,
)
from engram_deploy.bundle.mapped_file import MappedFile
from engram_deploy.bundle.migration import migrated
from engram_deploy.bundle.paths import PathLike, user_path
from engram_deploy.bundle.replacement import NEXT_FOLDER, finish_replacement
from engram_deploy.errors import BundleError, EngramDeployError, field_problems

MAX_MANIFEST_BYTES = 64 << 20
_ATTEMPTS = 4


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    manifest_changed: bool = False  # since it was written

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Reads the manifest and checks every file's size. `check_digests` checks their content."""
        folder = user_path(path).absolute()
        try:
            finish_replacement(folder)
        except OSError as error:
            raise BundleError(
                f"An export has not finished replacing {folder}. If it was killed, open the bundle "
                f"once as a user who may write to it. {error}."
            ) from None
        fields = read_manifest_fields(folder)
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise BundleError(
                f"{folder} has format version {version}, which is newer than this release reads "
                f"({FORMAT_VERSION}). Upgrade engram-deploy."
            )
        digest = fields.pop(DIGEST_FIELD, None)
        try:
            manifest = Manifest.model_validate(migrated(fields))
        except ValidationError as error:
            raise _damaged(folder / MANIFEST_FILE, f"is invalid: {field_problems(error)}") from None
        for name in GRAPH_FILE, WEIGHTS_FILE:
            if name not in manifest.files:
                raise _damaged(folder / MANIFEST_FILE, f"does not list {name}")
        for name, record in manifest.files.items():
            file = folder / name
            if not file.is_file():
                raise _damaged(file, "is missing")
            if (size := file.stat().st_size) != record.size:
                state = "is truncated" if size < record.size else "has changed"
                raise _damaged(file, f"{state}: its size is {size:,} bytes, not {record.size:,}")
        has_none = digest is None and version in (1, 2)
        return cls(folder, manifest, not has_none and digest != manifest_digest(fields))

    @property
    def size(self) -> int:
        return sum(record.size for record in self.manifest.files.values())

    def graph(self, *preferred: str) -> Path:
        """The first of these graph files that the bundle has, or else its main one."""
        names = [name for name in preferred if name in self.manifest.files]
        return self.path / (names[0] if names else GRAPH_FILE)

    def read_tokenizer(self) -> bytes | None:
        has_one = TOKENIZER_FILE in self.manifest.files
        return (self.path / TOKENIZER_FILE).read_bytes() if has_one else None

    def mapped(self, name: str) -> MappedFile:
        if name not in self.manifest.files:
            raise _damaged(self.path / MANIFEST_FILE, f"does not list {name}")
        return MappedFile(self.path / name, self.manifest.files[name])

    def changed_files(self) -> list[str]:
        """The files whose contents no longer have the recorded digest."""
        files = self.manifest.files
        changed = [name for name in files if not matches(self.path / name, files[name])]
        return [MANIFEST_FILE] * self.manifest_changed + changed

    def check_digests(self) -> None:
        if changed := self.changed_files():
            raise _damaged(self.path / changed[0], "is damaged or was edited: it fails its digest")

    def save_manifest(self) -> None:
        fields = json.loads(self.manifest.model_dump_json())
        text = json.dumps(fields | {DIGEST_FIELD: manifest_digest(fields)}, indent=1)
        (self.path / MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")


def read_whole[Result](
    path: PathLike, read: Callable[[Bundle], Result], discard: Callable[[Result], None]
) -> Result:
    """What `read` makes of one bundle. It starts again if the files are replaced meanwhile."""
    folder = user_path(path).absolute()
    for _ in range(_ATTEMPTS):
        before = _stamps(folder)
        try:
            result = read(Bundle.open(folder))
        except (EngramDeployError, OSError) as error:
            if _stamps(folder) != before:
                continue
            if isinstance(error, OSError):
                raise BundleError(f"Cannot read {folder}: {error}.") from error
            raise
        if _stamps(folder) == before:
            return result
        discard(result)
    raise BundleError(f"{folder} keeps changing. Try again when its export or copy has finished.")


def _stamps(folder: Path) -> dict[str, Stamp]:
    stamps = {}
    for name in NEXT_FOLDER, *BUNDLE_FILES:
        with suppress(OSError):
            stamps[name] = stamp_of((folder / name).stat())
    return stamps


def read_manifest_fields(folder: Path) -> dict[str, Any]:
    """The manifest of a bundle of any format version, unvalidated."""
    file = folder / MANIFEST_FILE
    if not folder.exists():
        raise BundleError(f"There is no bundle at {folder}: the folder does not exist.")
    if not file.is_file():
        raise BundleError(
            f"{folder} is not a bundle: it has no {MANIFEST_FILE}. "
            "Make one with `engram-deploy export`."
        )
    if file.stat().st_size > MAX_MANIFEST_BYTES:
        raise _damaged(file, f"is larger than {MAX_MANIFEST_BYTES >> 20} MB")
    try:
        fields = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(file, f"is truncated or unreadable ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BundleError(f"{folder} is not a bundle: another program wrote its {MANIFEST_FILE}.")
    return fields


def _damaged(file: Path, problem: str) -> BundleError:
    return BundleError(f"{file} {problem}. Copy or export the bundle again.")
