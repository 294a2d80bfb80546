"""Hugging Face decoders: their config fields and tensor names."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from engram_deploy.checkpoints.checkpoint import Checkpoint, check_tensors
from engram_deploy.checkpoints.configs import refuse_unsupported, refuse_window, validate
from engram_deploy.errors import CheckpointError, UnsupportedModelError, listing
from engram_deploy.models.spec import ModelSpec, RopeScaling, Width
from engram_deploy.models.upstream_recipe import UpstreamConfig

# The supported families, and where their defaults differ from Llama's.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}
_SUPPORTED = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1.0,),
    "quantization_config": (),
    "auto_map": (),  # the model's own code would decide what it computes
}
_RENAMED = {
    "token_emb.": "embed_tokens.",
    "attention.wq.": "self_attn.q_proj.",
    "attention.wk.": "self_attn.k_proj.",
    "attention.wv.": "self_attn.v_proj.",
    "attention.wo.": "self_attn.o_proj.",
    "attention.q_norm.": "self_attn.q_norm.",
    "attention.k_norm.": "self_attn.k_norm.",
    "feed_forward.w1.": "mlp.gate_proj.",
    "feed_forward.w2.": "mlp.down_proj.",
    "feed_forward.w3.": "mlp.up_proj.",
    "norm1.": "input_layernorm.",
    "norm2.": "post_attention_layernorm.",
}


class HuggingFaceConfig(BaseModel):
    """The defaults are those of transformers."""

    vocab_size: int
    hidden_size: Width
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: Width
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None  # transformers 4
    rope_parameters: dict[str, Any] | None = None  # transformers 5
    sliding_window: int | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[str] | None = None
    engram: UpstreamConfig | None = None


def is_huggingface(config: Mapping[str, Any]) -> bool:
    # Native configs may carry a `model_type` of their own among their training settings.
    return "model_type" in config and "dim" not in config


def spec_from_huggingface(config: Mapping[str, Any], max_length: int | None = None) -> ModelSpec:
    family = str(config["model_type"])
    if family == "engram":
        raise CheckpointError(
            "This is an engram-peft adapter. Name its base model, and give this as --adapter."
        )
    if family not in FAMILIES:
        raise UnsupportedModelError(
            f"A graph is written by hand only for {listing(FAMILIES)}, and model_type is "
            f"{family!r:.60}. Export traces other decoders from their whole folder, without "
            "--config, unless the config has `engram`. Then build the model in Python, and trace "
            "it with `export_module(..., cache=True)`.",
            f"model_type {family!r:.60}",
        )
    refuse_unsupported(config, _SUPPORTED)
    fields = validate(HuggingFaceConfig, FAMILIES[family] | dict(config))
    refuse_window(_window(family, fields), fields.max_position_embeddings, max_length)
    rope = fields.rope_scaling or fields.rope_parameters or {}
    refuse_unsupported(rope, _SUPPORTED)
    return validate(
        ModelSpec,
        {
            "vocab_size": fields.vocab_size,
            "dim": fields.hidden_size,
            "n_layers": fields.num_hidden_layers,
            "n_heads": fields.num_attention_heads,
            "n_kv_heads": fields.num_key_value_heads or fields.num_attention_heads,
            "head_dim": fields.head_dim or fields.hidden_size // fields.num_attention_heads,
            "hidden_dim": fields.intermediate_size,
            "max_seq_len": fields.max_position_embeddings,
            "rope_theta": rope.get("rope_theta", fields.rope_theta),
            "rope_scaling": _rope_scaling(rope),
            "norm_eps": fields.rms_norm_eps,
            "qkv_bias": family == "qwen2",
            "qk_norm": family == "qwen3",
            "tied": fields.tie_word_embeddings,
            "engram": fields.engram.spec() if fields.engram else None,
        },
    )


def _window(family: str, fields: HuggingFaceConfig) -> int | None:
    """The sliding window, if any block has one."""
    kinds = set(fields.layer_types or ()) - {"full_attention"}
    if unknown := kinds - ({"sliding_attention"} if fields.sliding_window else set()):
        raise UnsupportedModelError(
            f"layer_types has {listing(sorted(unknown))}, which is not supported.",
            "these layer_types",
        )
    if not family.startswith("qwen") or kinds:
        return fields.sliding_window
    # Qwen's configs carry a window even where no block uses it.
    slides = fields.layer_types is None and fields.max_window_layers < fields.num_hidden_layers
    return fields.sliding_window if fields.use_sliding_window and slides else None


def _rope_scaling(rope: Mapping[str, Any]) -> dict[str, Any] | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        return {name: rope.get(name) for name in RopeScaling.model_fields}
    # Dynamic scaling starts past max_position_embeddings, where no bundle's context reaches.
    if kind in ("default", "dynamic") or (kind, rope.get("factor")) == ("linear", 1):
        return None
    raise UnsupportedModelError(
        f"rope_scaling of type {kind!r} is not supported; llama3 is.",
        f"rope_scaling of type {kind!r:.40}",
    )


def _stored_name(name: str) -> str:
    if name == "output.weight":
        return "lm_head.weight"
    if name.startswith("engrams."):
        return name
    for ours, theirs in _RENAMED.items():
        name = name.replace(ours, theirs)
    return f"model.{name}"


def read_huggingface(spec: ModelSpec, stored: Mapping[str, Tensor]) -> Checkpoint:
    # Older files hold the rotary frequencies, which transformers also recomputes on loading.
    weights = {name: t for name, t in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    return check_tensors(spec, weights, _stored_name, may_tie=spec.tied)
