"""Turning a path or a Hugging Face id into a local path."""

from collections.abc import Callable, Sequence
from functools import partial
from glob import escape
from pathlib import Path
from typing import Any

from engram_deploy.bundle import PathLike, user_path
from engram_deploy.bundle.hub import download, first_download, is_hub_id, similar_path
from engram_deploy.checkpoints.configs import read_json
from engram_deploy.checkpoints.tokenizer import TOKENIZER_PATTERNS
from engram_deploy.checkpoints.weight_files import WEIGHT_SUFFIXES, choose_weights
from engram_deploy.errors import CheckpointError

_download = partial(download, failure=CheckpointError)
_SMALL_FILES = ["config.json", "generation_config.json", "adapter_config.json", "*.index.json"]


def hub_id(source: PathLike) -> str | None:
    """None for a local path. A mistyped one must not be sent to the hub, nor fetch from it."""
    path = user_path(source)
    if path.exists():
        return None
    if is_hub_id(source) and path.suffix not in (*WEIGHT_SUFFIXES, ".json"):
        return str(source)
    similar = similar_path(path)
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
    small = [*_SMALL_FILES, *TOKENIZER_PATTERNS]
    folder = first_download(repo_id, revision, small, CheckpointError)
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


def _file_names(repo_id: str, folder: Path) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return [name for name in list_repo_files(repo_id, revision=folder.name) if "/" not in name]
    except Exception:  # offline, the hub's client serves its cache, and so does this
        return [path.name for path in folder.iterdir()]
