"""Runs the CPU benchmarks, prints a report in Markdown, and draws the README's chart."""

import argparse
import platform
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.adapter import adapter
from benchmarks.chart import chart
from benchmarks.decode import decode, step
from benchmarks.encoders import encoder, jobs
from benchmarks.everything import everything
from benchmarks.harnesses import harnesses
from benchmarks.host import host
from benchmarks.launches import launches
from benchmarks.memory import cold_tables, replicas
from benchmarks.peers import peers
from benchmarks.precision import precision
from benchmarks.run import BESIDE, Run
from benchmarks.scaling import export_cost, scaling
from benchmarks.scheduler import scheduler
from benchmarks.serving import serving
from benchmarks.serving_peers import serving_peers
from benchmarks.sizes import engines, quantization
from benchmarks.soak import soak
from benchmarks.speculation import speculation
from benchmarks.traced import gpt2, traced
from benchmarks.weights import weights

_SPEED = (
    decode,
    step,
    scheduler,
    speculation,
    peers,
    weights,
    adapter,
    traced,
    gpt2,
    encoder,
    jobs,
    everything,
    host,
)
_SERVER = serving, serving_peers, harnesses, soak
_COSTS = precision, quantization, engines, launches, export_cost, scaling, cold_tables, replicas
PARTS = {part.__name__: part for part in (*_SPEED, *_SERVER, *_COSTS)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--work", type=Path, default=Path("out/bench"), help="needs 40 GB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--fasta", type=Path, help="a genome, to train the example model on")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout, with its programs in build/bin")
    parser.add_argument("--chart", type=Path, help="default: speed.svg in the work folder")
    parser.add_argument("--beside", default=BESIDE, help="the commit that `host` compares with")
    parser.add_argument(
        "--reuse-bundles", action="store_true", help="`host` keeps this checkout's last bundles"
    )
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    run = Run(given.work.absolute(), given.threads, given.rounds, given.fasta, given.llama_cpp)
    run.beside, run.reuse_bundles = given.beside, given.reuse_bundles
    run.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(run.threads)
    machine = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    method = f"{run.threads} threads, {machine}; median (range) of {run.rounds} rounds"
    run.say(f"{method}. torch {version('torch')}.")
    for name in given.parts or PARTS:
        run.say(f"## {name}")
        PARTS[name](run)
    (run.work / "report.md").write_text("\n".join(run.report), encoding="utf-8")
    if run.bars:
        drawn = chart(run.bars, f"Decode, tokens a second, at batch 1. {method}.")
        (given.chart or run.work / "speed.svg").write_text(drawn, encoding="utf-8")


if __name__ == "__main__":
    main()
