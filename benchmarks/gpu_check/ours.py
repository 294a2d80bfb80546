"""Each row through this package's public calls, on one backend."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import engram_deploy as ed
from benchmarks import encoder_model
from benchmarks.gpu_check.plan import TOP_P, Row, Subject
from engram_deploy.options import BackendName

_FIELDS = {"score": "log_likelihood", "embed": "embedding", "variants": "score"}


class Ours:
    def __init__(self, subject: Subject, source: Any, backend: BackendName, bundle: Path) -> None:
        """`source` is a decoder's folder, or an encoder's module."""
        target = "tensorrt" if backend == "tensorrt" else "onnxruntime"
        options: dict[str, Any] = {"target": target, "precision": "fp16", "verify": False}
        if subject.decoder:
            ed.export(source, bundle, **options)
        else:
            example, tokenizer = encoder_model.example(), encoder_model.tokenizer()
            ed.export_module(source, example, bundle, tokenizer=tokenizer, **options)
        if backend == "tensorrt":
            ed.build_engine(bundle, **subject.engine)
        self._model = ed.load(bundle, backend)

    def prepare(self, row: Row, folder: Path) -> Callable[[], Any]:
        """A function that runs the row, from its files or prompts to results on the host."""
        model = self._model
        if row.job == "generate":
            prompts = row.prompts(model.vocab_size)
            options: dict[str, Any] = {"temperature": 1.0, "top_p": TOP_P} if row.sampled else {}
            # The baselines neither guess ahead nor find a prompt that an earlier round cached.
            options |= {"stop_ids": [], "speculate": False}
            return lambda: model.generate(
                prompts, row.length, cache_salt=str(time.perf_counter_ns()), **options
            )
        job, files = getattr(ed, row.job), row.files(folder)
        window = row.length if row.job == "variants" else None
        return lambda: [getattr(r, _FIELDS[row.job]) for r in job(model, *files, window=window)]
