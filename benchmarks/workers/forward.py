"""Runs an encoder in a process of its own, so that its peak memory is its own.

Arguments: the runner, its model, and the threads. A request names a file of ids, which the logits
then replace, or else gives the arguments of a command.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np


def load(runner: str, path: str, threads: int) -> Callable[[np.ndarray], np.ndarray]:
    if runner == "bundle":
        import engram_deploy

        return engram_deploy.load(path, "cpu", threads).logits
    if runner == "stock":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda ids: session.run(None, {"input_ids": ids})[0]
    if runner == "openvino":
        sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports its use
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.compile_model(path, "CPU", settings)
        return lambda ids: compiled(ids)[0]
    import torch

    sys.path.insert(0, str(Path(__file__).parents[2]))
    from benchmarks.encoder_model import encoder

    torch.set_num_threads(threads)
    model = encoder()
    return torch.inference_mode()(lambda ids: model(input_ids=torch.tensor(ids)).logits.numpy())


forward = load(sys.argv[1], sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else None
for request in map(json.loads, sys.stdin):
    if forward:
        np.save(request["ids"], forward(np.load(request["ids"])))
    else:
        from engram_deploy.cli import main

        with redirect_stdout(sys.stderr), suppress(SystemExit):
            main(request["command"])
    status = Path("/proc/self/status").read_text()
    print(json.dumps({"peak": 1024 * int(status.partition("VmHWM:")[2].split()[0])}), flush=True)
