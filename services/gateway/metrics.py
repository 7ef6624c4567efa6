"""The gateway's Prometheus series, named as vLLM names them."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.services.gateway.backends.failover import Outcome, RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.backends.router import Reason
from draftmesh.services.gateway.model_status import ModelStatus, State
from draftmesh.services.gateway.output.choice import Choice
from draftmesh.shared.merged_metrics import MergedCollector
from draftmesh.shared.tally import Tally
from draftmesh.shared.wire import FinishReason

_BUCKETS_S = [float(f"{digits}e{exponent}") for exponent in range(-3, 3) for digits in (1, 2, 3, 5, 7.5)]
_POSITIONS_FROM_START = 8
_RESPONSES_MEANING = "Responses to anything but probes, by status."
_STATUSES_FROM_START = (200, 400, 401, 403, 404, 413, 429, 500, 502, 503, 504)


class GatewayMetrics:
    """The gateway's registry, in which each family holds the series of all models."""

    def __init__(self, prefix: str, models: Callable[[], Iterable["Metrics"]]) -> None:
        self._responses = Counter(
            prefix + "http_responses", _RESPONSES_MEANING, ["model_name", "status"], registry=None
        )
        self.registry = CollectorRegistry()
        self.registry.register(MergedCollector(lambda: [*(each.registry for each in models()), self._responses]))

    def count_response(self, status: int) -> None:
        """Counts a response that concerns no model."""
        self._responses.labels("", status).inc()


class Metrics:
    """One model's series."""

    def __init__(
        self, prefix: str, model_name: str, pool: Pool, retries: RetryBudget, status: Callable[[], ModelStatus]
    ) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_PoolCollector(prefix, model_name, pool, retries, status))
        self._model_name = model_name

        def family(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(prefix + name, meaning, ["model_name", *labels], registry=self.registry)

        def counter(name: str, meaning: str) -> Counter:
            return family(name, meaning).labels(model_name)

        def seconds(name: str, meaning: str) -> Histogram:
            histogram = Histogram(prefix + name, meaning, ["model_name"], registry=self.registry, buckets=_BUCKETS_S)
            return histogram.labels(model_name)

        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were run, once for all samples.")
        self._embedded_tokens = counter("embedded_tokens", "Those of them that were embedded or reranked.")
        self.generation_tokens = counter("generation_tokens", "Output tokens that were kept.")
        self.cache_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.cache_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._predicted = counter("routing_predicted_tokens", "Prompt tokens that kv-index said were cached.")
        self._actual = counter("routing_actual_tokens", "Prompt tokens that were cached, for the same requests.")
        self._mispredicted = counter("routing_mispredicted_tokens", "The gap between the two, request by request.")
        self.time_to_first_token = seconds("time_to_first_token_seconds", "From arrival to the first token.")
        self.queue_time = seconds("request_queue_time_seconds", "In a worker's queue, before joining its batch.")
        self.inter_token_latency = seconds("inter_token_latency_seconds", "Between two steps of one answer.")
        self.e2e_latency = seconds("e2e_request_latency_seconds", "From arrival to the last token.")
        self.time_per_token = seconds("request_time_per_output_token_seconds", "An answer's mean, after its first.")
        self._drafts = counter("spec_decode_num_drafts", "Steps that verified a draft.")
        self._draft_tokens = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self._accepted_tokens = counter("spec_decode_num_accepted_tokens", "Draft tokens kept.")
        self._by_position = family(
            "spec_decode_num_accepted_tokens_per_pos", "Draft tokens kept, by depth.", "position"
        )
        self._by_source = family("draft_source_tokens", "Draft tokens, by source and outcome.", "source", "outcome")
        self.loads = counter("model_loads", "Times that `up` has loaded the model on demand.")
        self.unloads = counter("model_unloads", "Times that the workers of such a model have ended.")
        self.load_time = seconds("model_load_seconds", "From the start of such a load until the workers answer.")
        self._successes = family("request_success", "Answers that were completed.", "finished_reason")
        self._unfinished = counter("request_unfinished", "Answers that a failure or their client cut short.")
        self._responses = family("http_responses", _RESPONSES_MEANING, "status")

        for code in _STATUSES_FROM_START:
            self._responses.labels(model_name, code)
        for reason in get_args(FinishReason):
            self._successes.labels(model_name, reason)
        for position in range(_POSITIONS_FROM_START):
            self._by_position.labels(model_name, position)
        for source in SOURCES:
            for outcome in ("accepted", "rejected"):
                self._by_source.labels(model_name, source, outcome)

    def count_response(self, status: int) -> None:
        self._responses.labels(self._model_name, status).inc()

    def count_prediction(self, predicted_tokens: int, cached_tokens: int) -> None:
        self._predicted.inc(predicted_tokens)
        self._actual.inc(cached_tokens)
        self._mispredicted.inc(abs(predicted_tokens - cached_tokens))

    def count_embedding(self, prompt_tokens: int, queued_s: float, elapsed_s: float) -> None:
        """Counts a request for vectors or scores that has been answered."""
        self.prompt_tokens.inc(prompt_tokens)
        self._embedded_tokens.inc(prompt_tokens)
        self.queue_time.observe(queued_s)
        self.e2e_latency.observe(elapsed_s)
        self._successes.labels(self._model_name, "stop").inc()

    def count_answer(self, choice: Choice) -> None:
        """Counts an answer that is over, complete or not."""
        drafts = choice.drafts
        if choice.finish_reason:
            self._successes.labels(self._model_name, choice.finish_reason).inc()
        else:
            self._unfinished.inc()
        if not drafts.histogram:
            return
        self._drafts.inc(sum(drafts.histogram))
        self._draft_tokens.inc(drafts.drafted.total())
        self._accepted_tokens.inc(drafts.accepted.total())
        for position in range(len(drafts.histogram) - 1):
            self._by_position.labels(self._model_name, position).inc(sum(drafts.histogram[position + 1 :]))
        for source, outcome in drafts.by_source().items():
            self._by_source.labels(self._model_name, source, "accepted").inc(outcome.accepted)
            self._by_source.labels(self._model_name, source, "rejected").inc(outcome.rejected)


class ChoiceMeter:
    """One choice's metrics. `step` is kept cheap, because the gateway may share its cores with a model."""

    def __init__(
        self, metrics: Metrics, choice: Choice, prompt_tokens: int, arrived_s: float, *, first_sample: bool
    ) -> None:
        self.predicted_tokens: int | None = None
        """The cached tokens that kv-index predicted, if it was asked."""
        self._metrics = metrics
        self._choice = choice
        self._prompt_tokens = prompt_tokens
        self._first_sample = first_sample
        self._arrived_s = self._first_s = self._latest_s = arrived_s
        self._tokens = self._first_tokens = self._cached_tokens = 0

    @property
    def decode_s(self) -> float:
        """The time from the first step to the latest."""
        return self._latest_s - self._first_s

    def step(self) -> None:
        metrics, now_s = self._metrics, time.monotonic()
        if self._choice.steps == 1:
            self._first_s, self._first_tokens = now_s, len(self._choice.output_ids)
            metrics.time_to_first_token.observe(now_s - self._arrived_s)
            metrics.queue_time.observe(self._choice.queued_s)
            metrics.prompt_tokens.inc(self._prompt_tokens if self._first_sample else 0)
            metrics.cache_queries.inc(self._prompt_tokens)
        else:
            metrics.inter_token_latency.observe(now_s - self._latest_s)
        if self._choice.cached_tokens > self._cached_tokens:
            metrics.cache_hits.inc(self._choice.cached_tokens - self._cached_tokens)
            self._cached_tokens = self._choice.cached_tokens
        metrics.generation_tokens.inc(len(self._choice.output_ids) - self._tokens)
        self._tokens, self._latest_s = len(self._choice.output_ids), now_s

    def tally(self) -> Tally:
        """Returns the choice's counts. They leave out the request and its prompt, which several choices share."""
        choice = self._choice
        return Tally(
            cached_tokens=choice.cached_tokens if self._first_sample else 0,
            output_tokens=self._tokens,
            steps=choice.steps,
            decode_tokens=self._tokens - self._first_tokens,
            decode_seconds=self.decode_s,
            by_source={name: outcome.accepted for name, outcome in choice.drafts.by_source().items()},
            by_corpus=choice.drafts.by_corpus,
            saved_by_source=choice.drafts.saved_s,
        )

    def close(self) -> None:
        self._metrics.count_answer(self._choice)
        if self._choice.steps and self.predicted_tokens is not None:
            self._metrics.count_prediction(self.predicted_tokens, self._choice.cached_tokens)
        if self._choice.finish_reason:
            self._metrics.e2e_latency.observe(self._latest_s - self._arrived_s)
            if self._tokens > 1:
                self._metrics.time_per_token.observe(self.decode_s / (self._tokens - 1))


class _PoolCollector(Collector):
    """Reports the pool's figures, and those that the ready workers gave at their last probe."""

    def __init__(
        self, prefix: str, model_name: str, pool: Pool, retries: RetryBudget, status: Callable[[], ModelStatus]
    ) -> None:
        self._prefix = prefix
        self._status = status
        self._model_name = model_name
        self._pool = pool
        self._retries = retries

    def collect(self) -> Iterator[Metric]:
        infos = self._pool.worker_infos()
        pages = sum(info.total_pages for info in infos)
        usage = sum(info.used_pages for info in infos) / pages if pages else 0
        layout = {"block_size": str(infos[0].page_size if infos else 0), "num_gpu_blocks": str(pages)}
        yield self._gauge("workers_ready", "Workers and external backends that are ready.", len(self._pool.ready()))
        yield self._gauge("num_requests_running", "Requests in a batch.", sum(info.running for info in infos))
        yield self._gauge("num_requests_waiting", "Requests in a queue.", sum(info.waiting for info in infos))
        yield self._gauge("kv_cache_usage_perc", "Share of KV pages in use, from 0 to 1.", usage)
        yield self._gauge("cache_config_info", "The size and number of KV pages, as labels.", 1, **layout)
        status = self._status()
        states = GaugeMetricFamily(
            self._prefix + "model_state", "1 for the state that the model is in.", labels=["model_name", "state"]
        )
        for state in get_args(State):
            states.add_metric([self._model_name, state], state == status.state)
        yield states
        memory_bytes = (status.memory_bytes or 0) * (status.state != "unloaded")
        yield self._gauge("model_memory_bytes", "The part of `up`'s memory budget that the model holds.", memory_bytes)
        preemptions = CounterMetricFamily(
            self._prefix + "num_preemptions", "Requests paused for lack of KV pages.", labels=["model_name"]
        )
        preemptions.add_metric([self._model_name], self._pool.preemptions)
        yield preemptions
        decisions = CounterMetricFamily(
            self._prefix + "routing_decisions", "Backends chosen, by reason.", labels=["model_name", "reason"]
        )
        for reason in get_args(Reason):
            decisions.add_metric([self._model_name, reason], self._pool.decisions[reason])
        yield decisions
        failovers = CounterMetricFamily(
            self._prefix + "failovers",
            "Answers that lost their backend, by outcome.",
            labels=["model_name", "outcome"],
        )
        for outcome in get_args(Outcome):
            failovers.add_metric([self._model_name, outcome], self._retries.outcomes[outcome])
        yield failovers

    def _gauge(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        gauge = GaugeMetricFamily(self._prefix + name, meaning, labels=["model_name", *labels])
        gauge.add_metric([self._model_name, *labels.values()], value)
        return gauge
