"""Traced decoders: beside their written graphs, and GPT-2 beside transformers with its cache."""

import transformers

import engram_deploy as ed
from benchmarks.models import checkpoint
from benchmarks.run import Run
from engram_deploy.bench.live import TransformersBenchmark
from engram_deploy.bench.timing import BenchmarkRunner, BundleBenchmark, Workload, race
from engram_deploy.checkpoints import read_checkpoint

GPT2 = "openai-community/gpt2"


def traced(run: Run) -> None:
    for name in "music", "dna":
        folder, path = checkpoint(name, run.work), run.work / "bundles" / f"{name}-traced"
        module = read_checkpoint(folder).reference()
        ed.export_module(module, Workload().ids(2), path, cache=True, verify=False)
        models = {"written": run.load(folder), "traced": ed.load(path, "cpu", run.threads)}
        for rows in 1, 8:
            runners = {label: BundleBenchmark(model) for label, model in models.items()}
            _compare(run, f"`{name}`", dict(runners), rows, module.spec.vocab_size, 3 * run.rounds)


def gpt2(run: Run) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    for rows in 1, 8:
        peers: dict[str, BenchmarkRunner] = {"transformers": TransformersBenchmark(model)}
        peers["fp32"] = BundleBenchmark(run.load(GPT2))
        for weights in "int8", "int4":
            peers[weights] = BundleBenchmark(run.load(GPT2, weights=weights))
        _compare(run, "GPT-2", peers, rows, model.config.vocab_size, run.rounds)


def _compare(
    run: Run,
    title: str,
    runners: dict[str, BenchmarkRunner],
    rows: int,
    vocab_size: int,
    rounds: int,
) -> None:
    speeds = race(runners, Workload(rows), vocab_size, rounds)
    label, first = next(iter(speeds.items()))
    run.table(
        f"{title}, batch {rows}, tokens a second:",
        [
            "",
            "Prefill",
            "Decode",
            f"Prefill over {label}",
            f"Decode over {label}",
            "Logits differ by",
        ],
        [
            (
                name,
                s.prefill,
                s.decode,
                s.prefill.over(first.prefill),
                s.decode.over(first.decode),
                f"{s.difference:.0e}",
            )
            for name, s in speeds.items()
        ],
    )
