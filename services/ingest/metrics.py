"""The ingest service's Prometheus series."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from draftmesh.errors import DraftmeshError

_SECONDS_BUCKETS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)


class IngestMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        labels = ["model_name"]
        uploads = Counter("draftmesh_ingest_uploads", "Uploads by outcome.", [*labels, "outcome"], registry=registry)
        self._outcomes = {name: uploads.labels(model_name, name) for name in ("published", "refused", "failed")}
        self._running = Gauge(
            "draftmesh_ingest_uploads_running", "Uploads being received, queued or built.", labels, registry=registry
        ).labels(model_name)
        self._seconds = Histogram(
            "draftmesh_ingest_upload_seconds",
            "Time from an upload's start until it is published.",
            labels,
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        ).labels(model_name)
        self.tokens = Counter("draftmesh_ingest_tokens", "Tokens published.", labels, registry=registry).labels(
            model_name
        )
        self.learned_rebuilds = Counter(
            "draftmesh_ingest_learned_rebuilds", "Versions of learned corpora published.", labels, registry=registry
        ).labels(model_name)

    @contextmanager
    def upload(self) -> Iterator[None]:
        started, outcome = time.monotonic(), "failed"
        try:
            with self._running.track_inprogress():
                yield
            outcome = "published"
            self._seconds.observe(time.monotonic() - started)
        except DraftmeshError as error:
            outcome = "refused" if error.status < 500 else "failed"
            raise
        finally:
            self._outcomes[outcome].inc()
