"""An embedding worker's Prometheus series. Those that a generating worker has too keep their names."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from draftmesh.services.worker.embedding.scheduler import PassCounts
from draftmesh.services.worker.metrics import PREFIX, counter_by
from draftmesh.shared.wire import WorkerInfo


class EmbeddingMetrics:
    def __init__(self, info: Callable[[], WorkerInfo], counts: PassCounts) -> None:
        self._info, self._counts = info, counts

    def collect(self) -> Iterator[Metric]:
        info, counts = self._info(), self._counts
        yield GaugeMetricFamily(PREFIX + "requests_running", "Requests in the batch.", info.running)
        yield GaugeMetricFamily(PREFIX + "requests_waiting", "Requests in the queue.", info.waiting)
        for name, meaning, value in (
            ("steps", "Steps, each with one forward pass.", counts.passes),
            ("step_failures", "Steps that raised an error and failed their whole batch.", counts.failures),
            ("embedded_inputs", "Texts that were embedded, or pairs that were scored.", counts.inputs),
        ):
            yield CounterMetricFamily(PREFIX + name, meaning, value)
        yield counter_by("phase", "step_seconds", "Time in steps.", {"forward": counts.forward_s})
        yield counter_by("kind", "rows", "Rows of forward passes.", {"prefill": counts.rows})
