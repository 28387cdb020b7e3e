"""What `/metrics` reports. Nothing here is touched for each token, and no label comes from a request."""

from collections.abc import Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from stretto.serve.models import Served

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STATS = {
    "running": (GaugeMetricFamily, "Sequences that are running"),
    "waiting": (GaugeMetricFamily, "Sequences that are waiting"),
    "free_pages": (GaugeMetricFamily, "Free pages of the KV cache"),
    "total_pages": (GaugeMetricFamily, "Pages of the KV cache"),
    "preemptions": (CounterMetricFamily, "Sequences that gave up their pages"),
    "reused_tokens": (CounterMetricFamily, "Prompt tokens that were found in the cache"),
    "draft_tokens": (CounterMetricFamily, "Tokens that speculation guessed"),
    "accepted_draft_tokens": (CounterMetricFamily, "Guesses that were right"),
    "queued": (GaugeMetricFamily, "Sequences and inputs that count against max_queue"),
    "healthy": (GaugeMetricFamily, "1 while the model can serve"),
}


class Metrics(Collector):
    def __init__(self, models: Sequence[Served]) -> None:
        self._models, self._registry = models, prometheus.CollectorRegistry()
        self._registry.register(self)
        prometheus.ProcessCollector(registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels, "stretto", registry=self._registry)

        def histogram(name: str, meaning: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, labels, "stretto", registry=self._registry, buckets=SECONDS)

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._seconds = histogram("request_seconds", "From a request's arrival to its last byte", "route")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts and of embedded texts", "model")
        self.generated_tokens = counter("generated_tokens", "New tokens of requests that have ended", "model")
        self.first_token_seconds = histogram("first_token_seconds", "From queueing to the first token", "model")

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        states = {
            model.name: vars(model.engine.stats()) | {"queued": model.queued, "healthy": model.problem is None}
            for model in self._models
        }
        for name, (kind, meaning) in _STATS.items():
            family = kind(f"stretto_{name}", meaning, labels=["model"])
            for model, state in states.items():
                family.add_metric([model], state[name])
            yield family

    def page(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
