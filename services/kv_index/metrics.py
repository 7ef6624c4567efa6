"""kv-index's Prometheus series.

Those that llm-d's indexer also has use llm-d's names. No label holds text that a backend sent.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from draftmesh.cython_ext.kv.block_index import BlockIndex

_OURS = "draftmesh_kv_"
_LLM_D = "kvcache_index_"
# These lists let every series start at zero. A series that first appeared with a burst would hide it from `rate`.
_ERROR_KINDS = (
    *("bad_frames", "bad_msgpack", "bad_batch", "too_many_sources"),
    *("bad_event", "missing_field", "bad_pair", "bad_token", "bad_hash", "bad_field"),
)
_SKIP_REASONS = (
    *("ownership", "remote", "spec_kind", "too_many_tiers", "length_mismatch"),
    *("unknown_parent", "unnamed_lora", "hash_conflict", "extra_keys", "memory_cap"),
)
_LAG_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0)
_MAX_LAG_S = 3600.0
_LOOKUP_BUCKETS = (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01, 0.05)


class IndexMetrics:
    """A Prometheus collector. Its counts are plain integers read at each scrape, since some rise with every message."""

    def __init__(self, index: BlockIndex, registry: CollectorRegistry) -> None:
        self.batches = self.gaps = self.unfilled_gaps = self.replays = self.restarts = self.disconnects = 0
        self.sources = 0
        self.errors = Counter(dict.fromkeys(_ERROR_KINDS, 0))
        self._lags = [0] * (len(_LAG_BUCKETS) + 1)
        self._lag_sum_s = 0.0
        self.lookup_latency = Histogram(
            _LLM_D + "lookup_latency_seconds", "Time to score a prompt.", buckets=_LOOKUP_BUCKETS, registry=registry
        )
        self._index = index
        registry.register(self)

    def observe_lag(self, lag_s: float) -> None:
        if not 0 <= lag_s <= _MAX_LAG_S:  # The sender's clock may be wrong.
            lag_s = _MAX_LAG_S if lag_s > 0 else 0.0
        self._lags[bisect_left(_LAG_BUCKETS, lag_s)] += 1
        self._lag_sum_s += lag_s

    def collect(self) -> Iterator[Metric]:
        index = self._index
        events = CounterMetricFamily(_OURS + "events", "Events by type and shape.", labels=["type", "shape"])
        for labels, count in index.events.items():
            events.add_metric(labels, count)
        yield events
        lags = list(zip([*map(str, _LAG_BUCKETS), "+Inf"], accumulate(self._lags), strict=True))
        yield HistogramMetricFamily(_OURS + "lag_seconds", "Age of a live batch when applied.", lags, self._lag_sum_s)
        errors = self.errors.copy()
        errors.update(index.errors)
        yield _labelled_counter("kind", "errors", "Messages and events that could not be read.", errors)
        skips = dict.fromkeys(_SKIP_REASONS, 0) | index.skips
        yield _labelled_counter("reason", "skipped_events", "Events left out of the index, whole or in part.", skips)
        for name, meaning, count in (
            (_OURS + "batches", "Batches applied, live or replayed.", self.batches),
            (_OURS + "gaps", "Batches that arrived while an earlier one was missing.", self.gaps),
            (_OURS + "unfilled_gaps", "Times that a source was cleared because batches were lost.", self.unfilled_gaps),
            (_OURS + "replays", "Requests for replay.", self.replays),
            (_OURS + "restarts", "Sources cleared because their backend restarted, or may have.", self.restarts),
            (_OURS + "disconnects", "Connections to backends that ended.", self.disconnects),
            (_OURS + "lookup_blocks", "Blocks of all scored prompts.", index.lookup_blocks),
            (_LLM_D + "lookup_requests", "Prompts scored.", index.lookups),
            (_LLM_D + "lookup_hits", "Blocks of scored prompts that the best pod held.", index.lookup_hits),
            (_LLM_D + "max_pod_hit_count", "The same as lookup_hits.", index.lookup_hits),
            (_LLM_D + "admissions", "Keys that a source came to hold.", index.admissions),
            (_LLM_D + "evictions", "Hashes in removals.", index.evictions),
        ):
            yield CounterMetricFamily(name, meaning, count)
        yield GaugeMetricFamily(_OURS + "sources", "Caches in the index, one for each pod and rank.", self.sources)
        yield GaugeMetricFamily(_OURS + "index_blocks", "Held blocks, summed over the sources.", index.blocks)
        yield GaugeMetricFamily(_OURS + "index_pages", "Backends' KV pages in the index.", index.pages)
        yield GaugeMetricFamily(
            _OURS + "index_bytes", "Memory that counts against --max-index-bytes.", index.used_bytes
        )


def _labelled_counter(label: str, name: str, meaning: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(_OURS + name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
