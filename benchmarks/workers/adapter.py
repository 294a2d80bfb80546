"""engram-peft, in its own environment. Arguments: base model, adapter folder to write, threads."""

import json
import sys
import time
from contextlib import redirect_stdout

import numpy as np
import torch
import transformers
from engram_peft import EngramConfig, get_engram_model

name, folder = sys.argv[1:3]
torch.set_num_threads(int(sys.argv[3]))
torch.set_grad_enabled(False)
torch.manual_seed(0)
with redirect_stdout(sys.stderr):
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    config = EngramConfig(engram_vocab_size_per_ngram=[200_000] * 2, gating_zero_init=False)
    model = get_engram_model(base, config, transformers.AutoTokenizer.from_pretrained(name)).eval()
    for label, weight in model.engram_layers.named_parameters():
        if weight.dim() != 2 or "embedding" in label:  # the conv starts at zero, the norms at one
            weight.normal_(float(weight.dim() == 1), 0.3)
    model.save_pretrained(folder)

for request in map(json.loads, sys.stdin):
    ids, prompt = torch.tensor([request["ids"]]), request["prompt"]
    if "logits" in request:
        np.savez(request["logits"], input_ids=ids, logits=model(ids, use_cache=False).logits)
    past = model(ids[:, :prompt], use_cache=True).past_key_values
    start = time.perf_counter()
    for token in ids[:, prompt:].split(1, dim=1):
        past = model(token, past_key_values=past, use_cache=True).past_key_values
    print((ids.shape[1] - prompt) / (time.perf_counter() - start), flush=True)
