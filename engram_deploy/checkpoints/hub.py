"""Turning a path or a Hugging Face id into a local path."""

import difflib
import os
import re
from collections.abc import Callable, Sequence
from glob import escape
from pathlib import Path
from typing import Any

from engram_deploy.bundle import PathLike, user_path
from engram_deploy.checkpoints.configs import read_json
from engram_deploy.checkpoints.tokenizer import TOKENIZER_PATTERNS
from engram_deploy.checkpoints.weight_files import WEIGHT_SUFFIXES, choose_weights
from engram_deploy.errors import CheckpointError
from engram_deploy.progress import note

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = ["config.json", "generation_config.json", "adapter_config.json", "*.index.json"]


def hub_id(source: PathLike) -> str | None:
    """None for a local path. A mistyped one must not be sent to the hub, nor fetch from it."""
    path = user_path(source)
    if path.exists():
        return None
    similar = _similar_path(path)
    is_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not path.parent.is_dir()
    if is_id and not similar and path.suffix not in (*WEIGHT_SUFFIXES, ".json"):
        return str(source)
    raise CheckpointError(
        f"{path} does not exist. "
        + (f"Did you mean {similar}? " if similar else "")
        + "Give a folder, a weights file or a Hugging Face id (owner/name, where no local folder "
        "has a name like the owner's)."
    )


def locate(
    source: PathLike,
    revision: str | None = None,
    check: Callable[[Path], object] = lambda folder: None,
    weights: Sequence[str] = (),
    code: bool = False,
) -> Path:
    """A download brings the small files first, which `check` may refuse, and then the weights.

    `weights` names those that are wanted, in order of preference, where they have fixed names.
    `code` brings the model's own Python files too.
    """
    if (repo_id := hub_id(source)) is None:
        if revision is not None:
            raise CheckpointError(f"--revision is for a Hugging Face id, and {source} is local.")
        return user_path(source)
    note(f"There is no local path {repo_id}, so it is taken for a Hugging Face id.")
    folder = _download(repo_id, revision, [*_SMALL_FILES, *TOKENIZER_PATTERNS])
    check(folder)
    commit, names = folder.name, _file_names(repo_id, folder)
    if code:
        _download(repo_id, commit, ["*.py"])
    chosen = next((name for name in weights if name in names), None)
    if not (chosen := chosen if weights else choose_weights(names, repo_id)):
        return folder
    wanted = {chosen}
    if chosen.endswith(".index.json"):
        shards = read_json(folder / chosen).get("weight_map")
        wanted = set(map(str, shards.values())) if isinstance(shards, dict) else wanted
    if not all((folder / name).exists() for name in wanted):
        _download(repo_id, commit, list(map(escape, wanted)))
    return folder / chosen


def folder_config(source: PathLike, revision: str | None) -> dict[str, Any]:
    """The config.json of a folder or an id, and nothing else of it. Empty if it has none."""
    repo_id = hub_id(source)
    folder = _download(repo_id, revision, ["config.json"]) if repo_id else user_path(source)
    return read_json(file) if (file := folder / "config.json").is_file() else {}


def _similar_path(path: Path) -> Path | None:
    """An existing path that differs from this one in the spelling of a single part."""
    missing = [part for part in (path, *path.parents) if not part.exists()][-1]
    try:
        names = [entry.name for entry in missing.parent.iterdir()]
    except OSError:
        return None
    close = difflib.get_close_matches(missing.name, names, cutoff=0.8)
    candidates = (missing.with_name(name) / path.relative_to(missing) for name in close)
    return next(filter(os.path.exists, candidates), None)


def _file_names(repo_id: str, folder: Path) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return [name for name in list_repo_files(repo_id, revision=folder.name) if "/" not in name]
    except Exception:  # offline, the hub's client serves its cache, and so does this
        return [path.name for path in folder.iterdir()]


def _download(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the snapshot's folder, whose name is its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import (
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )

    try:
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        causes = error, error.__cause__
        reason = str(error).strip().partition("\n")[0]
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            message = f"{repo_id} is gated. Accept its terms on Hugging Face, then {log_in}."
        elif isinstance(error, RevisionNotFoundError):
            message = f"{repo_id} has no revision {revision!r}."
        elif isinstance(error, RepositoryNotFoundError):
            message = (
                f"{repo_id} does not exist as a local path, nor as a public model on Hugging "
                f"Face. For a private one, {log_in}."
            )
        else:
            message = (
                f"{repo_id} does not exist as a local path, and cannot be downloaded from Hugging "
                f"Face: {reason} If it is gated or private, {log_in}."
            )
        raise CheckpointError(message) from error
