"""Turning a path or a Hugging Face id into a local path."""

import os
import re
from pathlib import Path

from engram_deploy.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")
_SMALL_FILES = ["*.json", "chat_template.jinja"]


def locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    # A mistyped local path must not be sent to the hub, nor fetch a stranger's model from it.
    is_id = isinstance(source, str) and _HUB_ID.fullmatch(source) and not path.parent.is_dir()
    if not is_id or path.suffix in _FILE_SUFFIXES:
        raise CheckpointError(
            f"{path} does not exist. Give a folder, a weights file or a Hugging Face id "
            "(owner/name, where no local folder is called owner)."
        )
    return _download(str(source))


def _download(repo_id: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for weights in "*.safetensors", "pytorch_model*.bin":
            patterns = [*_SMALL_FILES, weights]
            folder = snapshot_download(repo_id, allow_patterns=patterns, ignore_patterns="*/*")
            if any(Path(folder).glob(weights)):
                break
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{repo_id} does not exist as a local path, and cannot be downloaded from "
            f"Hugging Face: {reason}"
        ) from error
    return Path(folder)
