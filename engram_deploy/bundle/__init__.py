"""The folder that export writes and the runtimes read."""

from engram_deploy.bundle.digests import record_file
from engram_deploy.bundle.files import Bundle, read_whole
from engram_deploy.bundle.paths import PathLike, user_path

__all__ = ["Bundle", "PathLike", "read_whole", "record_file", "user_path"]
