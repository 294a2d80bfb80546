"""A source's tokenizer, as transformers builds it from its files."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from engram_deploy.bundle.manifest import TOKENIZER_FILE
from engram_deploy.bundle.tokenizer import PROBES, parse_tokenizer, probe_ids
from engram_deploy.checkpoints.configs import parse_json, read_bytes, validate
from engram_deploy.checkpoints.python_tokenizers import own_probes, rebuilt
from engram_deploy.errors import CheckpointError, listing
from engram_deploy.models.spec import ChatSpec

SETTINGS_FILE = "tokenizer_config.json"
_VOCABULARY_FILES = (TOKENIZER_FILE, "vocab.json", "vocab.txt", "tokenizer.model")
TOKENIZER_PATTERNS = (
    *(*_VOCABULARY_FILES, "merges.txt"),
    *(SETTINGS_FILE, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
TokenizerFiles = Mapping[str, Path]  # by their names in a folder


@dataclass(frozen=True)
class BuiltTokenizer:
    content: bytes  # a tokenizer.json that needs no other file
    chat: ChatSpec | None = None
    eos_id: int | None = None
    mask_id: int | None = None


def plain_tokenizer(content: bytes) -> BuiltTokenizer:
    """One with no settings beside it, whose mask token is known only by its usual names."""
    masks = map(parse_tokenizer(content).token_to_id, ("[MASK]", "<mask>"))
    return BuiltTokenizer(content, mask_id=next((i for i in masks if i is not None), None))


def tokenizer_files(folder: Path) -> TokenizerFiles:
    paths = (path for pattern in TOKENIZER_PATTERNS for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}


def has_vocabulary(files: TokenizerFiles) -> bool:
    """A bare vocab.json or vocab.txt may be anything, so it counts only with its settings."""
    described = SETTINGS_FILE in files and any(name in files for name in _VOCABULARY_FILES)
    return TOKENIZER_FILE in files or described


def build_tokenizer(files: TokenizerFiles, config: Mapping[str, Any]) -> BuiltTokenizer:
    """transformers picks the class by the model's `config` too."""
    contents = {name: _clean(path) for name, path in files.items()}
    if TOKENIZER_FILE in files:
        try:
            parse_tokenizer(contents[TOKENIZER_FILE])
        except ValueError as error:
            raise CheckpointError(
                f"{files[TOKENIZER_FILE]} is not a valid tokenizer for tokenizers "
                f"{tokenizers.__version__}: {error}."
            ) from None
        if len(files) == 1:  # transformers did not save it, and it is whole as it is
            return plain_tokenizer(contents[TOKENIZER_FILE])
    place = next(files[name].parent for name in _VOCABULARY_FILES if name in files)
    if SETTINGS_FILE in files:
        settings = parse_json(contents[SETTINGS_FILE], str(files[SETTINGS_FILE]))
        if settings.get("auto_map"):
            raise _unusable(
                place,
                "it needs code of its own (auto_map), which is run only for an encoder's folder",
            )
    import transformers

    # From a copy, which has no byte-order marks and no code.
    with tempfile.TemporaryDirectory() as folder:
        hints = {key: config[key] for key in ("model_type", "tokenizer_class") if config.get(key)}
        for name, content in (contents | {"config.json": json.dumps(hints).encode()}).items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        try:
            # It knows some models by name, whose files name the wrong class.
            known = hints.get("model_type") in transformers.CONFIG_MAPPING
            kind: Any = transformers.AutoConfig if known else transformers.PreTrainedConfig
            model = kind.for_model(**hints) if known else kind(**hints)
            model.name_or_path = config.get("name_or_path", "")
            built: Any = transformers.AutoTokenizer.from_pretrained(
                folder, config=model, trust_remote_code=False
            )
        except Exception as error:  # each class of tokenizer has errors of its own
            reason = " ".join(str(error).replace(folder, str(place)).split())[:400]
            raise _unusable(
                place, f"transformers cannot load {listing(files)}: {reason}"
            ) from error
    return from_transformers(built, place)


def from_transformers(built: Any, place: object) -> BuiltTokenizer:
    backend, probes = getattr(built, "backend_tokenizer", None), []
    problem = "and its own file encode {!r:.40} differently"
    if not isinstance(backend, tokenizers.Tokenizer):
        if (backend := rebuilt(built)) is None:
            raise _unusable(
                place, f"{type(built).__name__} runs in Python, and has no tokenizer.json"
            )
        probes, problem = (
            own_probes(built),
            "runs in Python, and no tokenizer.json encodes {!r:.40} as it does",
        )
    content = backend.to_str().encode()
    # A class may do more in Python than the file that it saves.
    saved = parse_tokenizer(content)
    for text in *PROBES, " a".join(built.all_special_tokens), *probes:
        if (ids := probe_ids(saved, text)) is not None and ids != built(text)["input_ids"]:
            raise _unusable(place, f"{type(built).__name__} {problem.format(text)}")
    return BuiltTokenizer(content, _chat(built), built.eos_token_id, built.mask_token_id)


def _clean(path: Path) -> bytes:
    content = read_bytes(path)
    try:
        return content if path.suffix == ".model" else content.decode("utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text: {error}.") from None


def _chat(built: Any) -> ChatSpec | None:
    named = built.chat_template
    named = named if isinstance(named, dict) else {"default": named}
    if named.get("default") is None:
        return None
    fields = {
        "template": named["default"],
        "tool_template": named.get("tool_use"),
        "tokens": {k: v for k, v in built.special_tokens_map.items() if isinstance(v, str)},
    }
    return validate(ChatSpec, fields, "chat template")


def _unusable(place: object, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The tokenizer in {place} cannot be exported: {reason.rstrip('.')}. For a bundle that "
        'takes letters, give the config an "alphabet". For one that takes ids, move those files.'
    )
