"""llama.cpp's decode speed, from its own benchmark program, where that is installed."""

import json
import subprocess
from pathlib import Path

from engram_deploy.checkpoints import Checkpoint

_NAMES = {
    "token_emb": "token_embd",
    "layers": "blk",
    "attention.wq": "attn_q",
    "attention.wk": "attn_k",
    "attention.wv": "attn_v",
    "attention.wo": "attn_output",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    "norm1": "attn_norm",
    "norm2": "ffn_norm",
}


def write_models(source: Checkpoint, folder: Path) -> dict[str, Path]:
    """For timing only: they have no vocabulary, and the rotary pairs are not reordered."""
    import gguf

    spec, paths = source.spec, {kind: folder / f"{kind}.gguf" for kind in ("fp32", "Q4_0")}
    writer = gguf.GGUFWriter(paths["fp32"], "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab_size)
    writer.add_context_length(spec.max_seq_len)
    writer.add_embedding_length(spec.dim)
    writer.add_block_count(spec.n_layers)
    writer.add_feed_forward_length(spec.hidden_dim)
    writer.add_head_count(spec.n_heads)
    writer.add_head_count_kv(spec.n_kv_heads)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    for name, tensor in source.tensors.items():
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        writer.add_tensor(
            "output_norm.weight" if name == "norm.weight" else name, tensor.float().numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    subprocess.run(["llama-quantize", *paths.values(), "Q4_0"], check=True, capture_output=True)
    return paths


def decode_rate(model: Path, prompt: int, count: int, threads: int) -> float:
    sizes = f"-p 0 -d {prompt} -n {count} -t {threads} -r 1 -ngl 0 -o json".split()
    result = subprocess.run(["llama-bench", "-m", model, *sizes], check=True, capture_output=True)
    return float(json.loads(result.stdout)[0]["avg_ts"])
