"""What the GPU did during a call. PyTorch's profiler sees the kernels of every library."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

_DEVICE_WORK = "kernel", "gpu_memcpy", "gpu_memset"
_DEAREST = 3


def profiled(run: Callable[[], object], device: str, trace: Path) -> dict[str, Any]:
    """It reads the trace's file, since the profiler's own events are slow to build."""
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        run()
    profiler.export_chrome_trace(str(trace))
    return summary(json.loads(trace.read_text(errors="replace"))["traceEvents"])


def summary(events: list[dict[str, Any]]) -> dict[str, Any]:
    """The seconds in which anything ran, and the dearest kernels with their shares of the work."""
    work = sorted((e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") in _DEVICE_WORK)
    busy, reached = 0.0, -float("inf")
    times: Counter[str] = Counter()
    for start, duration, name in work:  # in microseconds; streams may overlap
        busy += max(0, start + duration - max(start, reached))
        reached = max(reached, start + duration)
        times[name] += duration
    shares = [(name, time / times.total()) for name, time in times.most_common(_DEAREST)]
    return {"busy": busy / 1e6, "launches": len(work), "dearest": shares}
