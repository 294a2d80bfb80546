"""Paths that the user names, and the ones that this package keeps for itself."""

import hashlib
import os
from pathlib import Path

from engram_deploy.errors import InputError

PathLike = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    """Expands `~`. As in a shell, `~name` stays as it is if there is no such user."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"{path!r:.60} is not a path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def user_cache(folder: str, key: str) -> Path:
    """A file of this user's own. It lies outside every bundle, so that none can forge it."""
    cache = user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return cache / "engram-deploy" / folder / hashlib.sha256(key.encode()).hexdigest()
