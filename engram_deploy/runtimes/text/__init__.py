"""Text to ids, and ids to text."""

import tokenizers

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import TOKENIZER_FILE
from engram_deploy.bundle.tokenizer import parse_tokenizer
from engram_deploy.errors import BackendError, InputError
from engram_deploy.models.spec import TextSpec
from engram_deploy.runtimes.text.alphabet import Alphabet
from engram_deploy.runtimes.text.codec import Codec
from engram_deploy.runtimes.text.subwords import Subwords


def make_codec(text: TextSpec, tokenizer: bytes | None, continues: bool) -> Codec | None:
    if text.alphabet:
        return Alphabet(text.alphabet)
    return None if tokenizer is None else Subwords(parse_tokenizer(tokenizer), continues)


def open_codec(bundle: Bundle) -> Codec | None:
    path, manifest = bundle.path / TOKENIZER_FILE, bundle.manifest
    try:
        return make_codec(manifest.text, bundle.read_tokenizer(), manifest.model.decodes)
    except ValueError as error:
        bundle.check_digests()
        raise BackendError(
            f"{path} is intact, but tokenizers {tokenizers.__version__} cannot read it: {error}. "
            "Install the version that it was exported with."
        ) from None


def required(codec: Codec | None) -> Codec:
    if codec is None:
        raise InputError(
            "This model has no tokenizer or alphabet, so it takes ids, not text. To use text, "
            'export with an "alphabet" in the config or a tokenizer.json beside the weights.'
        )
    return codec
