"""Loading a Hugging Face model through transformers, with its own code only if trusted."""

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from engram_deploy.bundle import PathLike
from engram_deploy.checkpoints.checkpoint import largest_magnitude
from engram_deploy.checkpoints.configs import read_json, refuse_unsupported
from engram_deploy.checkpoints.encoders import LiveEncoder, live_encoder
from engram_deploy.checkpoints.hub import folder_config, locate
from engram_deploy.checkpoints.huggingface import FAMILIES, is_huggingface
from engram_deploy.checkpoints.live_calls import backbone_name
from engram_deploy.checkpoints.tokenizer import (
    SETTINGS_FILE,
    BuiltTokenizer,
    build_tokenizer,
    from_transformers,
    has_vocabulary,
    tokenizer_files,
)
from engram_deploy.checkpoints.weight_files import read_weights
from engram_deploy.errors import CheckpointError, OutOfMemoryError, listing, reporting_memory
from engram_deploy.progress import progress

# The class that loads each kind of encoder, by how its architecture's name ends.
_LOADERS = {
    "ForMaskedLM": "AutoModelForMaskedLM",
    "ForPreTraining": "AutoModelForMaskedLM",
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
}
_BARE, CAUSAL = "AutoModel", "AutoModelForCausalLM"
_GENERATORS = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# What published files hold beside the model: the heads of other tasks, and computed buffers.
_UNUSED = re.compile(
    r"(^|\.)(pooler|seq_relationship|contact_head|position_ids|inv_freq)(\.|$)|^(cls|lm_head)\."
)


def is_encoder(config: Mapping[str, Any]) -> bool:
    return _loader(config) is not None


def read_encoder(
    source: PathLike | nn.Module, revision: str | None, trust_remote_code: bool
) -> LiveEncoder:
    """A live module comes with no example, so it can be run but not traced."""
    if isinstance(source, nn.Module):
        return live_encoder(source, None)
    if not is_encoder(folder_config(source, revision)):
        raise CheckpointError(
            f"{str(source)[:200]} is not a transformers folder of a masked model, a classifier or "
            "a bare encoder. Compare other modules from Python, or with a recording (--expected)."
        )
    module, folder, config = load_pretrained(source, revision, trust_remote_code)
    with _quietly():
        tokenizer = _tokenizer(folder, {**config, "name_or_path": source})
    alphabet = config.get("alphabet")
    encoder = live_encoder(module, _example(module), None if alphabet else tokenizer, alphabet)
    return replace(encoder, is_saved=True)


def load_pretrained(
    source: PathLike, revision: str | None, trust_remote_code: bool, loader: str | None = None
) -> tuple[Any, Path, dict[str, Any]]:
    """The model, its folder and its config. Without a `loader`, it is an encoder's."""

    def check(folder: Path) -> None:
        config = read_json(folder / "config.json")
        refuse_unsupported(config, {"quantization_config": ()})
        if not trust_remote_code and (config.get("auto_map") or _has_own_tokenizer(folder)):
            raise CheckpointError(
                f"{source} has code of its own (auto_map), which decides what it computes. Read "
                "that code and, if you trust it, pass --trust-remote-code to run it."
            )
        if loader == CAUSAL:
            _check_decodes(config, source)

    path = locate(source, revision, check, _WEIGHTS, code=trust_remote_code)
    check(folder := path if path.is_dir() else path.parent)
    config = read_json(folder / "config.json")
    with progress("Loading the model through transformers"), _quietly():
        return (
            _load(folder, config, loader or str(_loader(config)), trust_remote_code),
            folder,
            config,
        )


def _check_decodes(config: Mapping[str, Any], source: PathLike) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if not is_huggingface(config):
        raise CheckpointError(
            f"{source} is not a folder of transformers. Compare a bundle that was traced from "
            "another module with that module, from Python, or with a recording (--expected)."
        )
    family, own = str(config.get("model_type")), config.get("auto_map")
    is_known = family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or (
        isinstance(own, dict) and CAUSAL in own
    )
    if not is_known or config.get("is_encoder_decoder"):
        raise CheckpointError(
            f"{source} has model_type {family!r:.60}, which transformers does not load as a "
            "decoder alone. An encoder's config must name its class in `architectures`. Build any "
            "other model in Python, and trace it with `export_module`."
        )


def _architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _loader(config: Mapping[str, Any]) -> str | None:
    name, own = _architecture(config), config.get("auto_map")
    own = own if isinstance(own, dict) else {}
    if "model_type" not in config or name.endswith(_GENERATORS):
        return None
    for loader in *_LOADERS.values(), _BARE:
        if loader in own and (str(own[loader]).endswith(f".{name}") or not name):
            return loader
    if endings := [ending for ending in _LOADERS if name.endswith(ending)]:
        return _LOADERS[endings[0]]
    is_bare = name.endswith("Model") and config["model_type"] not in FAMILIES
    return _BARE if is_bare and not config.get("is_encoder_decoder") else None


def _load(folder: Path, fields: Mapping[str, Any], kind: str, trust_remote_code: bool) -> Any:
    import transformers

    loader = getattr(transformers, kind)
    try:
        with reporting_memory():
            module, report = loader.from_pretrained(
                folder,
                trust_remote_code=trust_remote_code,
                attn_implementation="eager",  # a config may name a kernel to download and run
                dtype=torch.float32,
                weights_only=True,
                output_loading_info=True,
            )
            if fields.get("auto_map"):
                _undo_initialization(module, folder)
            # With sdpa, transformers leaves out the cap that Gemma 2 puts on its scores.
            is_capped = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
            if module._supports_sdpa and not is_capped:
                module.set_attn_implementation("sdpa")
    except OutOfMemoryError:
        raise
    except Exception as error:  # each model has errors of its own
        reason = " ".join(str(error).split())[:500]
        raise CheckpointError(
            f"transformers {transformers.__version__} cannot load {folder}: "
            f"{type(error).__name__}: {reason}"
        ) from error
    missing, backbone = report["missing_keys"], backbone_name(module)
    lacks_head = missing and backbone and not any(n.startswith(f"{backbone}.") for n in missing)
    if lacks_head and loader is transformers.AutoModelForMaskedLM and not fields.get("auto_map"):
        # Many embedding models keep the name of the masked model that they were tuned from.
        warnings.warn(
            f"The weights have no head for {type(module).__name__}, so this is a bare encoder.",
            stacklevel=2,
        )
        module, report = module.base_model, {**report, "missing_keys": []}
    _check_weights(module, report, folder)
    module.config.return_dict = True
    return module.eval()


@torch.no_grad()
def _undo_initialization(module: Any, folder: Path) -> None:
    """transformers 5 leaves computed buffers empty, for the model's `_init_weights` to fill.

    Code that was written without that in mind keeps whatever was in memory, and may overwrite the
    loaded weights beside such a buffer. So both are taken from where they belong.
    """
    from transformers.initialization import no_init_weights

    with no_init_weights(), torch.random.fork_rng([]):
        fresh = dict(type(module)(module.config).named_buffers(remove_duplicate=False))
    for name, buffer in module.named_non_persistent_buffers():
        buffer.copy_(fresh[name])
    file = next(folder / name for name in _WEIGHTS if (folder / name).is_file())
    saved = read_weights(file).tensors
    for name, weight in module.state_dict().items():
        if name in saved and saved[name].shape == weight.shape:
            weight.copy_(saved[name])


def _check_weights(module: Any, report: Mapping[str, Any], folder: Path) -> None:
    """transformers fills missing weights at random, and drops those that it has no place for."""
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        module.pooler, missing = None, []  # a bare encoder saved from a model that had none
    kind = type(module).__name__
    if missing:
        raise CheckpointError(f"{folder} lacks weights that {kind} needs: {listing(missing)}.")
    if extra := sorted(name for name in report["unexpected_keys"] if not _UNUSED.search(name)):
        raise CheckpointError(
            f"{folder} holds weights for which {kind} has no place: {listing(extra)}. If your own "
            "code adds them, save it with the model (auto_map), or use `export_module`."
        )
    for name, weight in module.named_parameters():
        largest_magnitude(name, weight.detach())


def _has_own_tokenizer(folder: Path) -> bool:
    return (folder / SETTINGS_FILE).is_file() and bool(
        read_json(folder / SETTINGS_FILE).get("auto_map")
    )


def own_tokenizer(folder: Path) -> BuiltTokenizer | None:
    """Call it only after `load_pretrained`, which refuses such a folder unless it is trusted."""
    if not _has_own_tokenizer(folder):
        return None
    import transformers

    try:
        built = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    except Exception as error:
        raise CheckpointError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    return from_transformers(built, folder)


def _tokenizer(folder: Path, config: Mapping[str, Any]) -> BuiltTokenizer | None:
    if own := own_tokenizer(folder):
        return own
    files = tokenizer_files(folder)
    described = has_vocabulary(files) or "vocab.txt" in files
    return build_tokenizer(files, config) if described else None


def _example(module: Any) -> dict[str, Any]:
    accepted = inspect.signature(module.forward).parameters
    ids = torch.arange(8)[None] % module.config.vocab_size
    example: dict[str, Any] = {"input_ids": ids}
    if "attention_mask" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        example["attention_mask"] = torch.ones_like(ids)
    if "token_type_ids" in accepted and getattr(module.config, "type_vocab_size", 0) > 1:
        example["token_type_ids"] = torch.zeros_like(ids)
    has_head = type(module).__name__.endswith(tuple(_LOADERS))
    if has_head and backbone_name(module) is None and "output_hidden_states" in accepted:
        example["output_hidden_states"] = True
    return example


@contextmanager
def _quietly() -> Iterator[None]:
    """What its report on the weights would say is checked here, and raised."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()
