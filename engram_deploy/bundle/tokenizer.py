"""Reading a `tokenizer.json`, at export and at load."""

import tokenizers

from engram_deploy.errors import BackendError, pip_install

# Texts on which two tokenizers with one vocabulary may still differ.
PROBES = (
    *("", "ACGTACGTTGCA", "acgtn ACG TAC", "Hello, world! It's 12345.678"),
    *("  two  spaces\n\nand\ta tab \r\n", "caf\u00e9 cafe\u0301 \ufb01 \u732b \U0001f600"),
)


def parse_tokenizer(content: bytes) -> tokenizers.Tokenizer:
    """Raises ValueError only for content that the library rejects, and never for a bad install."""
    if not tokenizers.__version__.startswith("0."):
        raise BackendError(
            f"tokenizers {tokenizers.__version__} is installed, and engram-deploy needs an earlier "
            f"version. Run `{pip_install('tokenizers')}`."
        )
    tokenizer = tokenizers.Tokenizer.from_buffer(content)
    # Settings left over from training would cut or pad a prompt without a word.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def probe_ids(
    tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool = True
) -> list[int] | None:
    """None if the tokenizer refuses the text, as one with no unknown token does."""
    try:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
    except Exception:  # the library raises plain Exception
        return None
