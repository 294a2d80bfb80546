"""onnxruntime-genai, at its defaults, in its own environment. Arguments: model folder, threads."""

import json
import sys
import time

import numpy as np
import onnxruntime_genai as og

og.disable_telemetry_events()
config = og.Config(sys.argv[1])
settings = {"session_options": {"intra_op_num_threads": int(sys.argv[2])}}
config.overlay(json.dumps({"model": {"decoder": settings}}))
model = og.Model(config)

for request in map(json.loads, sys.stdin):
    times = [time.perf_counter()]
    options = og.GeneratorParams(model)
    options.set_search_options(do_sample=False, max_length=len(request["ids"]) + request["count"])
    generator = og.Generator(model, options)
    generator.append_tokens(request["ids"])
    if "logits" in request:
        np.save(request["logits"], generator.get_output("logits")[0])
    while not generator.is_done():
        generator.generate_next_token()
        times.append(time.perf_counter())
    print(json.dumps(times), flush=True)
