"""The worker's Prometheus series, named apart from the gateway's so that a sum over targets counts nothing twice."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from draftmesh.shared.store.base import LEARNED, OPERATOR, HeadManifest, Manifest
from draftmesh.shared.wire import WorkerInfo

PREFIX = "draftmesh_worker_"
_BUDGET_BOUNDS = [*(str(2.0**bits - 1) for bits in range(9)), "+Inf"]


class DiskCounts:
    """Plain numbers about --cache-dir. Only one thread adds to each."""

    def __init__(self) -> None:
        self.size_bytes = self.written_bytes = self.read_bytes = self.restored_tokens = 0
        self.submitted_parts = self.finished_parts = self.skipped_writes = self.declined_reads = 0
        self.read_s = 0.0
        self.failures = dict.fromkeys(("write", "read", "damaged"), 0)


class StepCounts:
    """Plain numbers that the engine's thread adds to and a scrape reads."""

    def __init__(self) -> None:
        self.steps = self.failures = self.output_tokens = self.proposer_passes = 0
        self.proposer_s = 0.0
        self.seconds = dict.fromkeys(("schedule", "draft", "forward", "verify", "commit"), 0.0)
        self.rows = dict.fromkeys(("prefill", "decode", "draft"), 0)
        self.budgets = [0] * len(_BUDGET_BOUNDS)
        self.lap_started = 0.0
        self.disk = DiskCounts()

    def lap(self, phase: str, now: float) -> None:
        """Adds the time since the last lap to `phase`."""
        self.seconds[phase] += now - self.lap_started
        self.lap_started = now

    def count_step(self, *, prefill: int, decode: int, draft: int) -> None:
        self.steps += 1
        self.rows["prefill"] += prefill
        self.rows["decode"] += decode
        self.rows["draft"] += draft
        if decode:
            self.budgets[min(draft.bit_length(), len(self.budgets) - 1)] += 1


class WorkerMetrics:
    def __init__(
        self,
        info: Callable[[], WorkerInfo],
        manifests: Callable[[], list[Manifest]],
        head_bytes: Callable[[], Mapping[HeadManifest, int | None]],
        counts: StepCounts,
    ) -> None:
        self._info = info
        self._manifests = manifests
        self._head_bytes = head_bytes
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        value: float
        info, counts = self._info(), self._counts
        for name, meaning, value in (
            ("requests_running", "Requests in the batch.", info.running),
            ("requests_waiting", "Requests in the queue.", info.waiting),
            ("kv_pages_used", "KV pages that requests hold.", info.used_pages),
            ("kv_pages", "KV pages in all.", info.total_pages),
            ("corpora", "Corpora loaded.", len(info.corpus_versions)),
        ):
            yield GaugeMetricFamily(PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("preemptions", "Requests that gave up their pages.", info.preemptions),
            ("steps", "Steps, each with one forward pass.", counts.steps),
            ("step_failures", "Steps that raised an error and failed their whole batch.", counts.failures),
            ("output_tokens", "Tokens that steps produced.", counts.output_tokens),
            ("proposer_passes", "Forward passes of draft models, MTP heads and trained heads.", counts.proposer_passes),
            ("proposer_seconds", "Time in those passes, which is part of the draft phase.", counts.proposer_s),
        ):
            yield CounterMetricFamily(PREFIX + name, meaning, value)
        yield counter_by("phase", "step_seconds", "Time in steps.", counts.seconds)
        yield counter_by("kind", "rows", "Rows of forward passes.", counts.rows)
        budgets = list(zip(_BUDGET_BOUNDS, accumulate(counts.budgets), strict=True))
        meaning = "Draft nodes that a decoding step verified, over all its requests."
        yield HistogramMetricFamily(PREFIX + "draft_budget_nodes", meaning, budgets, counts.rows["draft"])
        yield from self._corpora()
        yield from self._heads()
        yield from self._disk()

    def _disk(self) -> Iterator[Metric]:
        value: float
        disk, prefix = self._counts.disk, PREFIX + "disk_cache_"
        yield GaugeMetricFamily(prefix + "bytes", "Size of --cache-dir, with all who share it.", disk.size_bytes)
        pending = disk.submitted_parts - disk.finished_parts
        yield GaugeMetricFamily(prefix + "pending_writes", "Pages and states that wait for the disk.", pending)
        for name, meaning, value in (
            ("written_bytes", "Bytes written there.", disk.written_bytes),
            ("skipped_writes", "Writes given up: no room, or evicted or flushed first.", disk.skipped_writes),
            ("restored_tokens", "Prompt tokens that came from disk.", disk.restored_tokens),
            ("read_bytes", "Bytes read for them.", disk.read_bytes),
            ("read_seconds", "Time in those reads.", disk.read_s),
            ("declined_reads", "Prefixes that were faster to compute.", disk.declined_reads),
        ):
            yield CounterMetricFamily(prefix + name, meaning, value)
        yield counter_by("kind", "disk_cache_failures", "Failed writes and reads, and damaged files.", disk.failures)

    def _heads(self) -> Iterator[Metric]:
        """Tenants' heads are only counted, because `/metrics` needs no key."""
        sizes = self._head_bytes()
        counts = dict.fromkeys(product(("operator", "tenant"), ("memory", "disk")), 0)
        for manifest, size in sizes.items():
            kind = "operator" if manifest.key.tenant == OPERATOR else "tenant"
            counts[kind, "disk" if size is None else "memory"] += 1
        meaning = "Trained heads that are held. Only those in memory draft."
        heads = GaugeMetricFamily(PREFIX + "heads", meaning, labels=["kind", "place"])
        for labels, count in counts.items():
            heads.add_metric(labels, count)
        yield heads
        yield GaugeMetricFamily(PREFIX + "head_bytes", "Memory that those take.", sum(filter(None, sizes.values())))
        hit_rate, created = (
            GaugeMetricFamily(PREFIX + name, meaning, labels=["version"])
            for name, meaning in (
                ("head_hit_rate", "How often the first guess of the operator's head was right, on held-out text."),
                ("head_created_timestamp_seconds", "When the operator's head was trained."),
            )
        )
        for manifest in sizes:
            if manifest.key.tenant == OPERATOR:
                hit_rate.add_metric([manifest.version], manifest.hit_rate)
                created.add_metric([manifest.version], manifest.created)
        yield from (hit_rate, created)

    def _corpora(self) -> Iterator[Metric]:
        groups = defaultdict(list)
        for manifest in self._manifests():
            groups[_corpus_labels(manifest)].append(manifest)
        tokens, size, created = (
            GaugeMetricFamily(PREFIX + name, meaning, labels=["kind", "version"])
            for name, meaning in (
                ("corpus_tokens", "Tokens in loaded corpora."),
                ("corpus_bytes", "Size of their snapshots."),
                ("corpus_created_timestamp_seconds", "When the newest of them was built."),
            )
        )
        for labels, manifests in groups.items():
            tokens.add_metric(labels, sum(manifest.tokens for manifest in manifests))
            size.add_metric(labels, sum(manifest.snapshot_bytes for manifest in manifests))
            created.add_metric(labels, max(manifest.created for manifest in manifests))
        yield from (tokens, size, created)


def _corpus_labels(manifest: Manifest) -> tuple[str, str]:
    """Returns a corpus's kind and version labels.

    Names are left out, because `/metrics` needs no key. Tenants' corpora share one series, so that no tenant can add
    series.
    """
    if manifest.key.name == LEARNED:
        return "learned", ""
    return ("operator", manifest.version) if manifest.key.tenant == OPERATOR else ("tenant", "")


def counter_by(label: str, name: str, meaning: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(PREFIX + name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
