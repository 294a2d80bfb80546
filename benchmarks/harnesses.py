"""Other people's clients, unchanged: lm-eval beside its own transformers backend, and guidellm."""

import json
import os
import random
import subprocess
import time
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.prompts import passage
from benchmarks.run import SMOL, Run
from benchmarks.servers import CHAT, COMPLETIONS, ours

_QUESTIONS, _CHOICES, _SHOTS = 40, 4, 3


def harnesses(run: Run) -> None:
    tools = run.environment("harnesses", "lm-eval[api,hf]==0.4.13", "guidellm==0.8.1").parent
    folder = run.work / "harnesses"
    folder.mkdir(exist_ok=True)
    _write_task(folder)
    with ours(run.bundle(SMOL).path, run.threads, "--name", SMOL) as server:
        address = f"http://127.0.0.1:{server.port}"
        backends = {
            "hf": f"pretrained={SMOL},dtype=float32",
            "local-completions": f"model={SMOL},base_url={address}/v1/completions",
        }
        (theirs, slow), (own, fast) = (_lm_eval(run, tools, folder, *b) for b in backends.items())
        gaps = np.abs(own - theirs)
        run.say(
            f"lm-eval: {len(own)} log-likelihoods, of {own[:, 0].mean():.0f} on average, differ "
            f"from transformers' by at most {gaps[:, 0].max():.1e}. {own[:, 1].sum():.0f} are "
            f"greedy, and {gaps[:, 1].sum():.0f} differ on that. The whole command took "
            f"{fast:.0f} s, and {slow:.0f} s with transformers."
        )
        report = folder / "guidellm.json"
        for path in COMPLETIONS, CHAT:
            options = {
                "--backend": f"kind=openai_http,target={address},request_format={path}",
                "--profile": "kind=concurrent,streams=4",
                "--constraint": "kind=max_requests,count=12",
                "--data": "kind=synthetic_text,prompt_tokens=64,output_tokens=32",
                "--output": f"kind=json,path={report}",
            }
            command = [str(tools / "guidellm"), "run", *chain(*options.items())]
            subprocess.run(command, check=True, capture_output=True, cwd=folder)
            metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
            tokens = metrics["output_token_count"]["successful"]["mean"]
            run.say(f"guidellm, {path}: {metrics['request_totals']}, of {tokens:.0f} tokens each.")


def _write_task(folder: Path) -> None:
    """Which words come next in a passage? The shots are the same for every question."""
    rng = random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for _ in range(_QUESTIONS):
            words = passage(rng, 32).split()
            ends = [words[30:], *(passage(rng, 2).split() for _ in range(_CHOICES - 1))]
            entry = {"start": " ".join(words[:30]), "ends": list(map(" ".join, ends)), "right": 0}
            print(json.dumps(entry), file=file)
    task = {
        "task": "next_words",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        **dict.fromkeys(["test_split", "fewshot_split"], "test"),
        "num_fewshot": _SHOTS,
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        **{"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": "right"},
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "next_words.yaml").write_text(json.dumps(task))


def _lm_eval(
    run: Run, tools: Path, folder: Path, backend: str, arguments: str
) -> tuple[np.ndarray, float]:
    """`[choices, 2]`: each log-likelihood, and whether it is the greedy one. And the time taken."""
    command = [tools / "lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", "next_words", "--include_path", folder, "--batch_size", "8"]
    command += ["--log_samples", "--output_path", folder / backend]
    start, variables = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": str(run.threads)}
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=variables)
    seconds, samples = time.perf_counter() - start, max((folder / backend).rglob("samples_*.jsonl"))
    entries = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda e: e["doc_id"])
    pairs = [
        (float(v), str(greedy) == "True") for e in entries for v, greedy in e["filtered_resps"]
    ]
    return np.array(pairs), seconds
