"""Telling a Hugging Face id from a path, and downloading from the hub."""

import difflib
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from engram_deploy.bundle.files import Bundle
from engram_deploy.bundle.manifest import BUNDLE_FILES, MANIFEST_FILE
from engram_deploy.bundle.paths import PathLike, user_path
from engram_deploy.bundle.staging import staged_file
from engram_deploy.errors import BundleError, EngramDeployError, pip_install
from engram_deploy.progress import note

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# In seconds. A machine behind a mirror may ask for years, which overflows the hub's HTTP client.
LONGEST_WAIT = 86_400


def locate_bundle(bundle: PathLike) -> Path:
    """The folder itself, or the download of `owner/name` or `owner/name@revision`.

    Engines are never downloaded, since they are executable code.
    """
    if not isinstance(bundle, str) or user_path(bundle).exists():
        return user_path(bundle)
    repo_id, _, revision = bundle.partition("@")
    if not is_hub_id(repo_id):
        return user_path(bundle)
    folder = first_download(repo_id, revision or None, [MANIFEST_FILE], BundleError)
    if not (folder / MANIFEST_FILE).exists():
        raise BundleError(
            f"{repo_id} is not a bundle: it has no {MANIFEST_FILE}. If it is a model, make one "
            f"with `engram-deploy export {repo_id} -o BUNDLE`."
        )
    from huggingface_hub import cached_assets_path

    # The hub's cache is made of links, and ONNX Runtime refuses weights that lie outside a folder.
    own = cached_assets_path("engram-deploy", repo_id, folder.name)
    if not _is_whole(folder):
        return download(repo_id, folder.name, BUNDLE_FILES, BundleError, own)
    try:  # the hub's client would take these from its cache only while it can reach the hub
        for name in BUNDLE_FILES:
            if (folder / name).exists() and not (own / name).exists():
                with staged_file(own / name) as unfinished:
                    shutil.copyfile(folder / name, unfinished)
    except OSError as error:
        raise BundleError(f"Cannot copy {repo_id} from the hub's cache: {error}.") from error
    return own


def _is_whole(snapshot: Path) -> bool:
    """It is if another program, such as `hf download`, has fetched the bundle."""
    try:
        Bundle.open(snapshot)
    except BundleError:
        return False
    return True


def is_hub_id(source: PathLike) -> bool:
    """A mistyped path must not be sent to the hub, nor fetch from it."""
    if not (isinstance(source, str) and _HUB_ID.fullmatch(source)):
        return False
    return not (Path(source).parent.is_dir() or similar_path(Path(source)))


def similar_path(path: Path) -> Path | None:
    """An existing path that differs from this missing one in the spelling of a single part."""
    missing = [part for part in (path, *path.parents) if not part.exists()][-1]
    try:
        names = [entry.name for entry in missing.parent.iterdir()]
    except OSError:
        return None
    close = difflib.get_close_matches(missing.name, names, cutoff=0.8)
    candidates = (missing.with_name(name) / path.relative_to(missing) for name in close)
    return next(filter(os.path.exists, candidates), None)


def first_download(
    repo_id: str, revision: str | None, patterns: Iterable[str], failure: type[EngramDeployError]
) -> Path:
    note(f"There is no local path {repo_id}, so it is taken for a Hugging Face id.")
    return download(repo_id, revision, patterns, failure)


def download(
    repo_id: str,
    revision: str | None,
    patterns: Iterable[str],
    failure: type[EngramDeployError],
    folder: Path | None = None,
) -> Path:
    """Returns `folder` or, without one, that of the snapshot, whose name is its commit."""
    try:
        from huggingface_hub import constants, errors, snapshot_download
    except ImportError:
        raise failure(
            f"{repo_id} does not exist as a local path. To download it from Hugging Face, run "
            f"`{pip_install('hub')}`."
        ) from None
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT)
    try:
        wanted = list(patterns)
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=wanted, local_dir=folder)
        )
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        causes = error, error.__cause__
        reason = str(error).strip().partition("\n")[0]
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            message = f"{repo_id} is gated. Accept its terms on Hugging Face, then {log_in}."
        elif isinstance(error, errors.RevisionNotFoundError):
            message = f"{repo_id} has no revision {revision!r}."
        elif isinstance(error, errors.RepositoryNotFoundError):
            message = (
                f"{repo_id} does not exist as a local path, nor as a public model on Hugging "
                f"Face. For a private one, {log_in}."
            )
        else:
            message = (
                f"{repo_id} does not exist as a local path, and cannot be downloaded from Hugging "
                f"Face: {reason} If it is gated or private, {log_in}."
            )
        raise failure(message) from error
