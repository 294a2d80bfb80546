"""Finding the same bundle for each replica, on whichever machine that is."""

import json
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from engram_deploy.bundle import Bundle, PathLike, user_path
from engram_deploy.bundle.digests import manifest_digest
from engram_deploy.bundle.hub import locate_bundle
from engram_deploy.errors import BundleError


@dataclass(frozen=True)
class Source:
    location: PathLike  # an absolute path, or a Hugging Face id
    digest: str  # of the manifest, which holds that of every other file

    @classmethod
    def find(cls, bundle: PathLike) -> tuple[Self, Bundle]:
        """Refuses a bad bundle before Ray is started. It does not load the weights."""
        opened = Bundle.open(locate_bundle(bundle))
        opened.check_digests()
        return cls(opened.path if user_path(bundle).exists() else bundle, _digest(opened)), opened

    def folder(self) -> Path:
        """Ask on the replica's own machine."""
        node = socket.gethostname()
        try:
            opened = Bundle.open(locate_bundle(self.location))
        except BundleError as error:
            raise BundleError(f"Every node needs the bundle. On {node}: {error}") from None
        if _digest(opened) != self.digest:
            raise BundleError(
                f"On {node}, {self.location} is not the bundle that this command started with. "
                "Every node needs that one, until the command ends."
            )
        return opened.path


def _digest(bundle: Bundle) -> str:
    return manifest_digest(json.loads(bundle.manifest.model_dump_json()))
