"""What `/metrics` reports. Nothing in it comes from a request's text."""

from collections.abc import Callable, Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
_RATES = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000)


class Metrics:
    def __init__(self, replica: str | None) -> None:
        self._labels = {"replica": replica} if replica else {}
        self._registry = registry = CollectorRegistry()
        self.paths: Collection[str] = ()  # any other is counted as one, so that labels stay few
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"engram_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"engram_{name}", meaning, buckets=buckets, registry=registry)

        self._responses = counter("responses", "Requests that have ended.", "path", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts and inputs.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were reused.")
        self.generated_tokens = counter("generated_tokens", "New tokens.")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _SECONDS
        )
        self.rate = histogram("tokens_per_second", "The speed of each finished choice.", _RATES)
        self.batch_inputs = histogram(
            "batch_inputs", "Inputs embedded or classified together.", (1, 2, 4, 8, 16, 32, 64)
        )

    def watch_queue(self, occupancy: Callable[[], tuple[int, int]]) -> None:
        for index, state in enumerate(["running", "waiting"]):
            gauge = Gauge(f"engram_requests_{state}", f"Rows {state} now.", registry=self._registry)
            gauge.set_function(lambda index=index: occupancy()[index])  # type: ignore[misc]

    def collect(self) -> Iterator[Metric]:
        """A scrape reaches one replica at a time, so each has series of its own."""
        for family in self._registry.collect():
            family.samples = [s._replace(labels=s.labels | self._labels) for s in family.samples]
            yield family

    def count_response(self, path: str, status: int) -> None:
        self._responses.labels(path if path in self.paths else "other", status).inc()
