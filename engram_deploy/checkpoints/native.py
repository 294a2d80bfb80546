"""The native format: upstream's backbone fields and tensor names, plus an `engram` object."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt
from torch import Tensor

from engram_deploy.checkpoints.checkpoint import Checkpoint, check_tensors
from engram_deploy.checkpoints.configs import refuse_unsupported, refuse_window, validate
from engram_deploy.errors import CheckpointError
from engram_deploy.models.spec import ModelSpec, Positive, Width
from engram_deploy.models.upstream_recipe import UpstreamConfig

_SUPPORTED = {
    "rope_scaling": (),
    "use_scaled_rope": (False,),
    "rope_interleaved": (False,),
    "hidden_act": ("silu", "swish"),
    "activation": ("silu", "swish", "swiglu"),
}


class NativeConfig(BaseModel):
    """Other keys are training settings, and are ignored."""

    vocab_size: int
    dim: Width
    n_layers: int
    n_heads: Width
    n_kv_heads: int | None = None
    hidden_dim: int
    max_seq_len: int
    rope_theta: float  # no default: no tensor could reveal a wrong guess
    norm_eps: Positive = Field(1e-6, validation_alias=AliasChoices("norm_eps", "rms_norm_eps"))
    tie_word_embeddings: bool = True
    sliding_window: NonNegativeInt | None = None
    engram: UpstreamConfig | None = None


def spec_from_config(config: Mapping[str, Any], max_length: int | None = None) -> ModelSpec:
    """The spec for a native config, such as `Transformer` takes."""
    refuse_unsupported(config, _SUPPORTED)
    fields = validate(NativeConfig, config)
    refuse_window(fields.sliding_window, fields.max_seq_len, max_length)
    if fields.engram and fields.engram.hidden_size not in (None, fields.dim):
        raise CheckpointError(
            f"Invalid config: engram.hidden_size is {fields.engram.hidden_size}, "
            f"but dim is {fields.dim}."
        )
    derived = {
        "n_kv_heads": fields.n_heads if fields.n_kv_heads is None else fields.n_kv_heads,
        "head_dim": fields.dim // fields.n_heads,
        "tied": fields.tie_word_embeddings,
        "engram": fields.engram.spec() if fields.engram else None,
    }
    return validate(ModelSpec, fields.model_dump(include=set(ModelSpec.model_fields)) | derived)


def read_native(spec: ModelSpec, stored: Mapping[str, Tensor]) -> Checkpoint:
    inside_blocks = any(re.match(r"layers\.\d+\.engram\.", name) for name in stored)

    def stored_name(name: str) -> str:
        return re.sub(r"^engrams\.(\d+)\.", r"layers.\1.engram.", name) if inside_blocks else name

    return check_tensors(spec, stored, stored_name, may_tie=spec.tied)
