"""What the parts of one benchmark run share: settings, files made once, and the report."""

import json
import signal
import subprocess
import sys
import venv
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import engram_deploy as ed
from engram_deploy.bench.timing import Rate
from engram_deploy.bundle import Bundle

ROOT = Path(__file__).resolve().parents[1]
BESIDE = "d81994c"  # release 0.7, whose host code could not keep a GPU busy
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Run:
    work: Path
    threads: int
    rounds: int
    fasta: Path | None
    llama_cpp: Path | None = None  # a checkout, built in its `build` folder
    beside: str = BESIDE  # the commit that the part `host` compares with
    reuse_bundles: bool = False  # that part's, from an earlier run of this checkout
    report: list[str] = field(default_factory=list)
    bars: dict[str, dict[str, Rate]] = field(default_factory=dict)  # for the chart, by panel
    _exported: set[Path] = field(default_factory=set)

    def bundle(self, source: Path | str, **options: Any) -> Bundle:
        """Exported once in a run, and never taken from an earlier one."""
        label = "-".join(
            [Path(source).name, *(f"{k}={Path(str(v)).name}" for k, v in options.items())]
        )
        path = self.work / "bundles" / label
        if path not in self._exported:
            ed.export(source, path, verify=False, **options)
            self._exported.add(path)
        return Bundle.open(path)

    def load(self, source: Path | str, **options: Any) -> ed.Model:
        return ed.load(self.bundle(source, **options).path, "cpu", self.threads)

    def environment(self, name: str, *requirements: str) -> Path:
        """The Python of a peer's own environment, whose libraries would clash with ours."""
        folder = self.work / "environments" / name
        python, ready = folder / "bin" / "python", folder / "ready"
        if not ready.exists():
            venv.create(folder, with_pip=True)
            install = [str(python), "-m", "pip", "install", "--quiet", f"torch=={version('torch')}"]
            subprocess.run([*install, *requirements], check=True, stdout=sys.stderr)
            ready.touch()
        return python

    def say(self, text: str) -> None:
        self.report.append(text + "\n")
        print(text + "\n", flush=True)

    def table(self, title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.say(f"{title}\n\n{markdown_table(header, rows)}")


class Worker:
    """A script of `workers/` in another environment. It answers each JSON line with one.

    `script` may instead be the name of a module. `options` are those of `Popen`.
    """

    def __init__(self, python: Path, script: str, *arguments: object, **options: Any) -> None:
        is_file = script.endswith(".py")
        program = [Path(__file__).parent / "workers" / script] if is_file else ["-m", script]
        command = list(map(str, [python, *program, *arguments]))
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options
        )

    def ask(self, **request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args!r} stopped without an answer.")
        return json.loads(answer)

    def kill(self) -> None:
        """From any thread. A request that is waiting for its answer then fails."""
        self._process.kill()

    def was_killed(self) -> bool:
        """As Linux kills the process that has used up the memory."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        return self._process.returncode == -signal.SIGKILL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.{0 if size > 1e7 else 1}f} MB"


def folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())
