"""How a server is set up, and the limits on what it takes. docs/serving.md states them."""

import ipaddress
from dataclasses import dataclass, field

from engram_deploy.errors import InputError
from engram_deploy.options import BackendName

API_KEY_VARIABLE = "ENGRAM_DEPLOY_API_KEY"
MAX_BODY_BYTES = 16 << 20
MAX_CHOICES = 128  # in one request: its prompts times `n`
MAX_INPUTS = 2048  # to embed or to classify in one request
MAX_HELD_BYTES = 256 << 20  # the bodies of all the requests that are being answered
MAX_VALUES = 1 << 21  # probabilities or log-probabilities in one response
CHARACTERS_A_TOKEN = 32  # a text with more for each token of the context is refused unread
CLIENT_SECONDS = 60  # for a body to arrive, and for a client to read what is waiting for it


@dataclass(frozen=True)
class ServerSettings:
    bundle: str  # a folder or a Hugging Face id
    name: str  # of the model, in the API
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    without_api_key: bool = False
    backend: BackendName = "auto"
    threads: int | None = None
    device: int = 0
    max_batch: int | None = None
    max_queue: int = 256
    prefix_cache_mb: int = 1024
    grace_seconds: int = 300  # for running requests, after SIGTERM
    replica: str | None = None  # which of several this is

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and all("!" <= letter <= "~" for letter in key)):
            raise InputError("The API key must be printable ASCII, with no spaces, and not empty.")
        if key and self.without_api_key:
            raise InputError(
                f"--no-api-key was given, and so was a key (--api-key or {API_KEY_VARIABLE})."
            )
        if not (key or self.without_api_key or self.on_loopback):
            raise InputError(
                f"Other machines can reach {self.host or 'every address'}. Give --api-key, set "
                f"{API_KEY_VARIABLE}, or pass --no-api-key to serve anyone."
            )

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)


def is_loopback(host: str) -> bool:
    """By its spelling alone. What another name resolves to is up to whoever owns that name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
