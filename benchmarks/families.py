"""Traces a tiny random model of every causal family in transformers, and says which ones work.

Each is exported without verification and then verified, so that a wrong bundle would show as one.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import engram_deploy as ed
from engram_deploy.models.backbone import randomize

WORKS, REFUSED, WRONG, UNTRIED = "works", "refused", "WRONG", "no tiny model"
_MOST_WEIGHTS = 30_000_000
_SMALL = {
    64: "hidden_size d_model n_embd embedding_size emb_dim word_embed_proj_dim input_embedding_size"
    " max_position_embeddings n_positions max_seq_len max_target_positions",
    48: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff"
    " moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp",
    97: "vocab_size vocab_size_per_layer_input",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    7: "sliding_window window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
    " num_key_value_heads num_experts_per_tok",
    1: "first_k_dense_replace n_group topk_group pad_token_id bos_token_id eos_token_id",
    3: "image_token_id image_token_index",
    0: "num_kv_shared_layers",
}
# Where a family's defaults lack the layers that its published models have, or do not fit together.
_OWN: dict[str, dict[str, Any]] = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
}


def small_fields(default: Any) -> dict[str, Any]:
    known = {*vars(default), *default.attribute_map}
    fields: dict[str, Any] = {
        name: size for size, names in _SMALL.items() for name in names.split() if name in known
    }
    if getattr(default, "sliding_window", None) is None:
        fields.pop("sliding_window", None)
    if "kv_lora_rank" in fields:  # latent attention has a key for each head
        fields |= {"num_key_value_heads": 4}
        fields.pop("head_dim", None)
    if kinds := list(dict.fromkeys(vars(default).get("layer_types") or ())):
        fields["layer_types"] = kinds * (2 // len(kinds) or 1)
        fields["num_hidden_layers"] = len(fields["layer_types"])
    if "is_decoder" in known:
        fields["is_decoder"] = True
    inner = ((name, getattr(default, name, None)) for name in default.sub_configs)
    return fields | {name: small_fields(config) for name, config in inner if config is not None}


def tiny_model(family: str) -> Any:
    fields = small_fields(transformers.AutoConfig.for_model(family)) | _OWN.get(family, {})
    config = transformers.AutoConfig.for_model(family, **fields)
    with torch.device("meta"):
        if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomize(model)
    with torch.no_grad():
        model(torch.full((2, 9), 5), use_cache=False)
    return model


def try_family(family: str) -> tuple[str, str, str]:
    """The family, its outcome and the reason."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        model = tiny_model(family)
    except Exception as error:
        return family, UNTRIED, repr(error)
    with tempfile.TemporaryDirectory() as folder:
        try:
            ed.export_module(model, torch.full((1, 4), 5), folder, cache=True, verify=False)
        except ed.EngramDeployError as error:
            return family, REFUSED, str(error)
        except Exception as error:
            return family, WRONG, repr(error)
        try:
            report = ed.verify(folder, model, backend="cpu", threads=1)
        except ed.EngramDeployError as error:
            return family, WRONG, str(error)
        return family, WORKS if report.passed else WRONG, str(report)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("families", nargs="*", help="values of model_type; all by default")
    parser.add_argument("--processes", type=int, default=2)
    given, outcomes = parser.parse_args(), defaultdict(list)
    with multiprocessing.Pool(given.processes, maxtasksperchild=16) as pool:
        families = given.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        for family, outcome, reason in pool.imap(try_family, families):
            print(f"{family}: {outcome}. {' '.join(reason.split())[:300]}", flush=True)
            outcomes[outcome].append(family)
    print(f"\ntransformers {transformers.__version__}")
    for outcome, names in outcomes.items():
        print(f"\n{outcome} ({len(names)}): {', '.join(names)}")
    sys.exit(WRONG in outcomes)


if __name__ == "__main__":
    main()
