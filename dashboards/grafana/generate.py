"""Writes the dashboards: `python dashboards/grafana/generate.py`."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BarGaugeDisplayMode, StackingMode, VizOrientation
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DashboardLinkType,
    DataSourceRef,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

FOLDER = Path(__file__).parent / "dashboards"
Panel = stat.Panel | timeseries.Panel | bargauge.Panel

# ---- Queries

# The series of kv-index and of the HTTP servers belong to no model. A worker names its model in one series alone.
_LABELLED_SERIES = re.compile(r"\b(draftmesh_(?!kv_|http_requests_|worker_(?!model_info))\w+)(?:\{(.*?)\})?")
_WORKER_SERIES = re.compile(r"(rate\()?\bdraftmesh_worker_(?!model_info)\w+(?:\{.*?\})?(?(1)\[.*?\]\))")
_OTHER_WORKERS = 'draftmesh_worker_model_info{model_name!~"$model"}'


def of_chosen_models(query: str) -> str:
    query = _LABELLED_SERIES.sub(lambda m: f'{m[1]}{{{m[2] + "," if m[2] else ""}model_name=~"$model"}}', query)
    return _WORKER_SERIES.sub(lambda m: f"({m[0]} unless on (instance) {_OTHER_WORKERS})", query)


def rate(series: str, by: str = "", prefix: str = "draftmesh_") -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({prefix}{series}[$__rate_interval]))"


def quantiles(histogram: str, prefix: str = "draftmesh_") -> dict[str, str]:
    buckets = rate(histogram + "_bucket", "le", prefix)
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 95, 99)}


def per(numerator: str, denominator: str, by: str = "") -> str:
    """The rate of each group, over the whole denominator's."""
    return f"{rate(numerator, by)} / scalar({rate(denominator)})" if by else f"{rate(numerator)} / {rate(denominator)}"


def ratio(numerator: str, denominator: str, by: str) -> str:
    """The rate of each group, over the same group's in the denominator."""
    return f"{rate(numerator, by)} / {rate(denominator, by)}"


# ---- Panels


def _fill(panel: Panel, title: str, description: str, unit: str, queries: dict[str, str]) -> Panel:
    panel.title(title).description(description).unit(unit).min(0)
    panel.datasource(DataSourceRef(type_val="prometheus", uid="${datasource}"))
    for ref_id, (legend, query) in enumerate(queries.items(), ord("A")):
        panel.with_target(
            prometheus.Dataquery().ref_id(chr(ref_id)).expr(of_chosen_models(query)).legend_format(legend)
        )
    return panel


def _colours(lowest: str, *higher: tuple[float, str]) -> dashboard.ThresholdsConfig:
    steps = [Threshold(value=value, color=colour) for value, colour in [(None, lowest), *higher]]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)


def figure(title: str, description: str, unit: str, query: str, colours: tuple = ("blue",)) -> Panel:
    """`colours` is the lowest range's, and then (threshold, colour) pairs."""
    panel = stat.Panel().span(6).height(4).thresholds(_colours(*colours))
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return _fill(panel, title, description, unit, {title: query})


def graph(title: str, description: str, unit: str, queries: dict[str, str], *, stacked: bool = False) -> Panel:
    panel = timeseries.Panel().span(8).height(8).fill_opacity(60 if stacked else 8)
    panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(common.VizLegendOptions().show_legend(True))
    if stacked:
        panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL))
    return _fill(panel, title, description, unit, queries)


def bars(title: str, description: str, unit: str, queries: dict[str, str]) -> Panel:
    panel = bargauge.Panel().span(8).height(8).max(1).thresholds(_colours("blue"))
    panel.orientation(VizOrientation.HORIZONTAL).display_mode(BarGaugeDisplayMode.BASIC)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return _fill(panel, title, description, unit, queries)


# ---- Dashboards

DECODE_ROWS = 'worker_rows_total{kind="decode"}'
ACCEPTED = 'draft_source_tokens_total{outcome="accepted"}'
CORPUS = "{{kind}} {{version}}"


def serving() -> list[Panel]:
    return [
        figure(
            "Workers ready",
            "Workers and outside engines, as the worst-placed gateway sees them. An unloaded model has none.",
            "none",
            "sum(min by (model_name) (draftmesh_workers_ready)) or vector(0)",
        ).span(4),
        figure(
            "Models unavailable",
            "Models that should have a backend, and have none. It is 1 too if no gateway answers.",
            "none",
            'sum(max by (model_name) (draftmesh_model_state{state="unavailable"})) or vector(1)',
            ("green", (1, "red")),
        ).span(4),
        figure("Output tokens per second", "Over all requests.", "short", rate("generation_tokens_total")).span(4),
        figure(
            "First token, p95",
            "From a request's arrival to its first token.",
            "s",
            quantiles("time_to_first_token_seconds")["p95"],
        ),
        figure(
            "Server errors",
            "The share of responses that are 5xx.",
            "percentunit",
            per('http_responses_total{status=~"5.."}', "http_responses_total"),
            ("green", (0.001, "orange"), (0.01, "red")),
        ),
        graph(
            "Responses",
            "By status, without probes. 429 means that the queues are full.",
            "reqps",
            {"{{status}}": rate("http_responses_total", "status") + " > 0"},
            stacked=True,
        ),
        graph(
            "How answers end",
            "An unfinished answer was cut short by its client or by a failure, perhaps after a 200.",
            "reqps",
            {
                "{{finished_reason}}": rate("request_success_total", "finished_reason"),
                "unfinished": rate("request_unfinished_total"),
            },
            stacked=True,
        ),
        graph(
            "Tokens per second",
            "Prompt tokens include those found in the cache.",
            "short",
            {"prompt": rate("prompt_tokens_total"), "output": rate("generation_tokens_total")},
        ),
        graph("Time to first token", "Includes the queue.", "s", quantiles("time_to_first_token_seconds")),
        graph(
            "Time per output token",
            "Each answer's mean, after its first token. This is what drafting lowers.",
            "s",
            quantiles("request_time_per_output_token_seconds"),
        ),
        graph("Whole answer", "From arrival to the last token.", "s", quantiles("e2e_request_latency_seconds")),
        graph(
            "Requests in workers",
            "A queue that does not empty calls for more workers.",
            "none",
            {"running": "sum(draftmesh_worker_requests_running)", "waiting": "sum(draftmesh_worker_requests_waiting)"},
            stacked=True,
        ),
        graph("Time in the queue", "Until a place in a batch.", "s", quantiles("request_queue_time_seconds")),
        graph(
            "Workers' busy time",
            "The share of time spent in steps. A busy worker can still take more requests into its batch.",
            "percentunit",
            {"{{instance}}": rate("worker_step_seconds_total", "instance")},
        ),
        graph(
            "KV pages in use",
            "Held by running requests. Pages that are only cached count as free.",
            "percentunit",
            {"{{instance}}": "draftmesh_worker_kv_pages_used / draftmesh_worker_kv_pages"},
        ),
        graph(
            "Interruptions",
            "Requests that lost their KV pages, their backend or their time, and steps that failed a whole batch.",
            "ops",
            {
                "preempted": rate("worker_preemptions_total"),
                "failover: {{outcome}}": rate("failovers_total", "outcome"),
                "deadline: {{reason}}": rate('http_requests_cut_total{job="gateway"}', "reason"),
                "failed steps": rate("worker_step_failures_total"),
            },
        ),
        graph(
            "Memory",
            "Resident in each process, with the mapped corpora that it has read.",
            "bytes",
            {"{{job}} {{instance}}": 'process_resident_memory_bytes{job=~"gateway|worker|ingest|kv-index"}'},
        ),
    ]


def models() -> list[Panel]:
    name, by = "{{model_name}}", "model_name"
    latency = rate("e2e_request_latency_seconds_bucket", "model_name, le")
    return [
        graph(
            "Models by state",
            "An unloaded model loads at its next request. An unavailable one should have a backend, and has none.",
            "none",
            {"{{state}}": "sum by (state) (max by (model_name, state) (draftmesh_model_state))"},
            stacked=True,
        ),
        graph(
            "Memory budget in use",
            "What `up` has set aside for each loaded model's weights and cache.",
            "bytes",
            {name: "max by (model_name) (draftmesh_model_memory_bytes)"},
            stacked=True,
        ),
        graph(
            "Loads and unloads per hour",
            "Many mean that the models push each other out: raise --memory-gb, or --idle-unload-s.",
            "short",
            {f"{name} {kind}": "3600 * " + rate(f"model_{kind}_total", by) for kind in ("loads", "unloads")},
        ),
        graph(
            "Time spent loading",
            "Counted when a load ends. The model's requests wait meanwhile.",
            "percentunit",
            {name: rate("model_load_seconds_sum", by)},
        ),
        graph("Requests", "Those that were completed.", "reqps", {name: rate("request_success_total", by)}),
        graph(
            "Whole request, p95",
            "From arrival to the last token, vector or score, including any wait for a load.",
            "s",
            {name: f"histogram_quantile(0.95, {latency})"},
        ),
        graph("Output tokens per second", "By model.", "short", {name: rate("generation_tokens_total", by)}).span(12),
        graph(
            "Embedded tokens per second",
            "The input of embedding and reranking models.",
            "short",
            {name: rate("embedded_tokens_total", by)},
        ).span(12),
    ]


def speculation() -> list[Panel]:
    return [
        figure(
            "Tokens per step",
            "For each decoding request; 1 without drafting. The speed-up is less, as a step with a draft is longer.",
            "short",
            per("worker_output_tokens_total", DECODE_ROWS),
        ),
        figure(
            "Output from drafts",
            "The share of output tokens that needed no step of their own.",
            "percentunit",
            "1 - " + per(DECODE_ROWS, "worker_output_tokens_total"),
        ),
        figure(
            "Nodes accepted",
            "Of those verified. Only one path of a tree can be accepted, so wide trees score low and still pay.",
            "percentunit",
            per("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"),
        ),
        figure(
            "Time spent drafting",
            "The share of step time that goes to building trees and choosing the budget.",
            "percentunit",
            per('worker_step_seconds_total{phase="draft"}', "worker_step_seconds_total"),
        ),
        graph(
            "Accepted tokens per second, by source",
            "What each source earns. Counted when an answer ends.",
            "short",
            {"{{source}}": rate(ACCEPTED, "source")},
            stacked=True,
        ),
        graph(
            "Acceptance by source",
            "The share of each source's verified nodes that were kept.",
            "percentunit",
            {"{{source}}": ratio(ACCEPTED, "draft_source_tokens_total", "source")},
        ),
        graph(
            "Draft models and heads",
            "Their share of the output tokens, and of the workers' time. Each runs only where it is expected to pay.",
            "percentunit",
            {
                "output": per(
                    'draft_source_tokens_total{source=~"draft_model|mtp|head",outcome="accepted"}',
                    "generation_tokens_total",
                ),
                "time": per("worker_proposer_seconds_total", "worker_step_seconds_total"),
            },
        ),
        graph(
            "Trained head",
            "The share of output tokens that trained heads drafted, and the operator's hit rate on held-out text.",
            "percentunit",
            {
                "output": per('draft_source_tokens_total{source="head",outcome="accepted"}', "generation_tokens_total"),
                "held-out hit rate": "max(draftmesh_worker_head_hit_rate)",
            },
        ),
        graph(
            "Trained heads held",
            "On the worker that has most. A head that has no room in memory waits on disk, and does not draft.",
            "none",
            {"{{kind}}, {{place}}": "max by (kind, place) (draftmesh_worker_heads)"},
        ),
        bars(
            "Acceptance by depth",
            "The share of drafts that were accepted at least this deep.",
            "percentunit",
            {
                f"depth {position + 1}": per(
                    f'spec_decode_num_accepted_tokens_per_pos_total{{position="{position}"}}',
                    "spec_decode_num_drafts_total",
                )
                for position in range(8)
            },
        ),
        graph(
            "Tokens per step, by worker",
            "A worker below the others may lack a corpus, or have a fuller batch.",
            "short",
            {"{{instance}}": ratio("worker_output_tokens_total", DECODE_ROWS, "instance")},
        ),
        graph(
            "Chosen budget",
            "Draft nodes verified. The budget shrinks as the batch fills or the drafts get worse.",
            "short",
            {
                "per request": per('worker_rows_total{kind="draft"}', DECODE_ROWS),
                "per step": per("worker_draft_budget_nodes_sum", "worker_draft_budget_nodes_count"),
                "per step, p95": quantiles("worker_draft_budget_nodes")["p95"],
            },
        ),
        graph(
            "Steps without a draft",
            "The share of decoding steps in which no node was offered, or none was worth its row.",
            "percentunit",
            {
                "{{instance}}": ratio(
                    'worker_draft_budget_nodes_bucket{le="0.0"}', "worker_draft_budget_nodes_count", "instance"
                )
            },
        ),
        graph(
            "Step time by phase",
            "The mean step. All but the forward pass is overhead.",
            "s",
            {"{{phase}}": per("worker_step_seconds_total", "worker_steps_total", "phase")},
            stacked=True,
        ).span(12),
        graph(
            "Rows per step",
            "What the mean forward pass holds: prompt tokens, one row for each decoding request, and draft nodes.",
            "short",
            {"{{kind}}": per("worker_rows_total", "worker_steps_total", "kind")},
            stacked=True,
        ).span(12),
    ]


def corpora() -> list[Panel]:
    created = "draftmesh_worker_corpus_created_timestamp_seconds"
    holders = (
        'count by (model_name, version) (draftmesh_worker_corpus_tokens{kind="operator"}'
        " * on (instance) group_left (model_name) draftmesh_worker_model_info)"
    )
    workers = 'count by (model_name) (draftmesh_worker_model_info{task="generate"})'
    return [
        figure("Corpora", "Loaded on the worker that has most.", "none", "max(draftmesh_worker_corpora)"),
        figure(
            "Snapshots",
            "Mapped by the worker that has most. Workers on one host share this memory.",
            "bytes",
            "max(sum by (instance) (draftmesh_worker_corpus_bytes))",
        ),
        figure(
            "Versions missing from a worker",
            "Of the operator's corpora. Above 0 only while a new version spreads.",
            "none",
            f"count({holders} < on (model_name) group_left {workers}) or vector(0)",
            ("green", (1, "orange")),
        ),
        figure(
            "Output from corpora",
            "The share of output tokens that a corpus drafted.",
            "percentunit",
            per('draft_source_tokens_total{source="corpus",outcome="accepted"}', "generation_tokens_total"),
        ),
        graph(
            "Tokens",
            "The operator's corpora by version, which GET /v1/corpora names. Tenants' and learned ones are summed.",
            "short",
            {CORPUS: "max by (kind, version) (draftmesh_worker_corpus_tokens)"},
        ),
        graph(
            "Workers holding each version",
            "After an upload, the new version should reach every worker and the old one vanish.",
            "none",
            {
                "{{version}}": 'count by (version) (draftmesh_worker_corpus_tokens{kind="operator"})',
                "all of {{model_name}}": workers,
            },
        ),
        graph(
            "Age of each worker's versions",
            "Since the version was built. For tenants' and learned corpora, the newest one's.",
            "s",
            {"{{instance}} " + CORPUS: f"time() - {created}"},
        ),
        graph(
            "Uploads per minute",
            "A refused upload was the caller's fault; a failed one was not.",
            "short",
            {
                "{{outcome}}": "60 * " + rate("ingest_uploads_total", "outcome"),
                "learned rebuilds": "60 * " + rate("ingest_learned_rebuilds_total"),
            },
            stacked=True,
        ),
        graph("Time to publish", "From an upload's start.", "s", quantiles("ingest_upload_seconds")),
        graph(
            "Tokens published per second",
            "In the versions that uploads published.",
            "short",
            {"tokens": rate("ingest_tokens_total")},
        ),
    ]


def routing() -> list[Panel]:
    return [
        figure(
            "Prefix cache hits",
            "The share of prompt tokens that did not have to be computed.",
            "percentunit",
            per("prefix_cache_hits_total", "prefix_cache_queries_total"),
        ),
        figure(
            "Index hits",
            "The share of scored blocks that the best backend held: the most that routing could gain.",
            "percentunit",
            f"{rate('lookup_hits_total', prefix='kvcache_index_')} / {rate('kv_lookup_blocks_total')}",
        ),
        figure(
            "Routed without the index",
            "The share of requests for which kv-index did not answer in time.",
            "percentunit",
            per('routing_decisions_total{reason="index_down"}', "routing_decisions_total"),
            ("green", (0.01, "orange"), (0.1, "red")),
        ),
        figure("Caches indexed", "One for each backend and rank.", "none", "max(draftmesh_kv_sources)"),
        graph(
            "Why a backend was chosen",
            "prefix: it held most of the prompt. spread: another held more but was busy. load: no cache mattered.",
            "reqps",
            {"{{reason}}": rate("routing_decisions_total", "reason")},
            stacked=True,
        ),
        graph(
            "Cached tokens per second, foretold and found",
            "A lasting gap means that the index is behind the caches.",
            "short",
            {kind: rate(f"routing_{kind}_tokens_total") for kind in ("predicted", "actual", "mispredicted")},
        ),
        graph("Lookup time", "To score one prompt.", "s", quantiles("lookup_latency_seconds", "kvcache_index_")),
        graph(
            "Events", "Received from all engines.", "ops", {"{{type}}": rate("kv_events_total", "type")}, stacked=True
        ),
        graph("Event lag", "A batch's age when applied. It includes clock skew.", "s", quantiles("kv_lag_seconds")),
        graph(
            "Trouble in the event streams",
            "Replay fills a gap. An unfilled gap or a restart clears what the index knew of that engine.",
            "ops",
            {
                kind.replace("_", " "): rate(f"kv_{kind}_total")
                for kind in ("gaps", "unfilled_gaps", "restarts", "disconnects", "errors")
            },
        ),
        graph("Blocks indexed", "Summed over the caches.", "short", {"{{instance}}": "draftmesh_kv_index_blocks"}).span(
            12
        ),
        graph(
            "Index memory", "What counts against its cap.", "bytes", {"{{instance}}": "draftmesh_kv_index_bytes"}
        ).span(12),
    ]


def _model_variable() -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable("model")
        .label("Model")
        .datasource(DataSourceRef(type_val="prometheus", uid="${datasource}"))
        .query("label_values(draftmesh_workers_ready, model_name)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(VariableOption(text="All", value="$__all"))
    )


def files() -> dict[str, str]:
    """The JSON of each dashboard, by file name."""
    texts = {}
    titles = {
        serving: "Serving",
        models: "Models",
        speculation: "Speculation",
        corpora: "Corpora",
        routing: "KV routing",
    }
    for panels, title in titles.items():
        others = dashboard.DashboardLink("draftmesh").type(DashboardLinkType.DASHBOARDS).tags(["draftmesh"])
        board = (
            dashboard.Dashboard(title)
            .uid(f"draftmesh-{panels.__name__}")
            .tags(["draftmesh"])
            .link(others.keep_time(True).include_vars(True))
            .time("now-30m", "now")
            .refresh("10s")
            .tooltip(DashboardCursorSync.CROSSHAIR)
            .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
            .with_variable(_model_variable())
        )
        for number, panel in enumerate(panels(), 1):
            board.with_panel(panel.id(number))
        model = board.build()
        model.links[0].placement = None  # The builder's default hides the links in a menu.
        texts[f"{panels.__name__}.json"] = JSONEncoder(sort_keys=True, indent=2).encode(model) + "\n"
    return texts


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
