"""Writes the reference pages of flags and metrics from the code: python docs/generate.py"""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args, get_origin

from cyclopts import App
from prometheus_client import CollectorRegistry

from draftmesh.cli.main import app
from draftmesh.cython_ext.kv.block_index import BlockIndex
from draftmesh.services.gateway.backends.failover import RetryBudget
from draftmesh.services.gateway.backends.pool import Pool
from draftmesh.services.gateway.metrics import Metrics
from draftmesh.services.gateway.model_status import ModelStatus
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.ingest.metrics import IngestMetrics
from draftmesh.services.kv_index.metrics import IndexMetrics
from draftmesh.services.worker.embedding.metrics import EmbeddingMetrics
from draftmesh.services.worker.embedding.scheduler import PassCounts
from draftmesh.services.worker.metrics import StepCounts, WorkerMetrics
from draftmesh.shared.secret import MeshSecret
from draftmesh.shared.store.base import CorpusKey, HeadManifest, Manifest
from draftmesh.shared.traffic import Traffic
from draftmesh.shared.wire import WorkerInfo

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py. Change the code, not this file. -->"


def table(header: list[str], rows: list[list[str]]) -> str:
    cells = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in row) + " |" for row in cells)


def commands() -> list[tuple[str, App]]:
    """Subcommands go by their parent's name."""
    found = []
    for name in app:
        if not name.startswith("-") and name != "serve":
            children = [app[name][child] for child in app[name] if not child.startswith("-")]
            found += [(name, command) for command in children or [app[name]]]
    return found


def flags_page() -> str:
    users: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for name, command in commands():
        for flag in command.assemble_argument_collection(default_parameter=app.default_parameter, parse_docstring=True):
            if flag.show and flag.name.startswith("--"):
                default = flag.field_info.default
                shown = (
                    "required"
                    if flag.required
                    else ""
                    if default in (None, (), "") or default is False
                    else f"`{default}`"
                )
                literals = [hint for hint in (flag.hint, *get_args(flag.hint)) if get_origin(hint) is Literal]
                choices = "".join(f" One of {', '.join(get_args(hint))}." for hint in literals)
                users[flag.name, shown, (flag.parameter.help or "") + choices][name] = None
    users["--config", "", "A [TOML file](../guide/running.md#settings) with flags as its keys."]["all"] = None
    rows = [[f"`{flag}`", ", ".join(names), default, meaning] for (flag, default, meaning), names in users.items()]
    summaries = [[f"`draftmesh {name}`", app[name].help.partition("\n")[0]] for name in app if not name.startswith("-")]
    return f"""{NOTICE}
# Commands and flags

{table(["Command", "Purpose"], summaries)}

Each flag has an environment variable: `--max-model-len` is `DRAFTMESH_MAX_MODEL_LEN`. The flag wins over it. Bad
input ends a command with one sentence and exit code 1, or 2 if the command line itself cannot be parsed.

{table(["Flag", "Commands", "Default", "Meaning"], sorted(rows, key=lambda row: row[0]))}
"""


def registries(data_dir: str) -> dict[str, CollectorRegistry]:
    settings = GatewaySettings(model="m", data_dir=data_dir)
    pool = Pool(settings, MeshSecret(settings))
    common, worker, embedding, ingest, kv_index = (CollectorRegistry() for _ in range(5))
    Traffic(settings, common, None)
    sizes = dict.fromkeys(["max_model_len", "vocab_size", "page_size", "total_pages"], 0)
    info = WorkerInfo(url="", model_name="m", tokenizer_fingerprint="", fingerprint="", **sizes)
    counts = dict.fromkeys(["created", "documents", "tokens", "snapshot_bytes"], 0)
    texts = dict.fromkeys(["version", "tokens_sha256", "tokenizer_fingerprint", "snapshot_checksum"], "")
    corpus = Manifest(key=CorpusKey(model_name="m", name="c"), **counts, **texts)
    stored = {"version": "", "created": 0, "snapshot_bytes": 0, "snapshot_checksum": ""}
    head = HeadManifest(key=corpus.key, training_tokens=0, hit_rate=0, **stored)
    worker.register(WorkerMetrics(lambda: info, lambda: [corpus], lambda: {head: 0}, StepCounts()))
    embedding.register(EmbeddingMetrics(lambda: info, PassCounts()))
    IngestMetrics(ingest, "m")
    IndexMetrics(BlockIndex(), kv_index)
    gateway = Metrics(settings.metrics_prefix, "m", pool, RetryBudget(1), lambda: ModelStatus(state="unloaded"))
    return {
        "Every service": common,
        "Gateway": gateway.registry,
        "Worker": worker,
        "Worker of an embedding or reranking model": embedding,
        "Ingest": ingest,
        "kv-index": kv_index,
    }


def metric_rows(registry: CollectorRegistry) -> list[list[str]]:
    rows = []
    for family in registry.collect():
        values: dict[str, dict[str, None]] = defaultdict(dict)
        for sample in family.samples:
            for label in sample.labels.keys() - {"model_name", "le"}:
                values[label][sample.labels[label]] = None
        labels = [
            f"`{label}`"
            + (f": {', '.join(filter(None, own))}" if len(own) > 1 and all(v[:1].isalpha() for v in own if v) else "")
            for label, own in sorted(values.items())
        ]
        name = family.name + "_total" * (family.type == "counter")
        rows.append([f"`{name}`", family.type, family.documentation, "; ".join(labels)])
    return rows


def metrics_page() -> str:
    with TemporaryDirectory() as data_dir:
        sections = [
            f"## {service}\n\n{table(['Series', 'Type', 'Meaning', 'Labels'], metric_rows(registry))}\n"
            for service, registry in registries(data_dir).items()
        ]
    return f"""{NOTICE}
# Metrics

Every service has these on `/metrics`, and on Linux the standard `process_` series. The gateway's and ingest's have
the label `model_name`. A worker has that label and `task` on `draftmesh_worker_model_info` alone, whose value is 1.
`--metrics-prefix vllm:` gives the gateway's series vLLM's names. Names that start with `kvcache_index_` are llm-d's.
[Monitoring](../guide/monitoring.md) says how to read them.

""" + "\n".join(sections)


def files() -> dict[Path, str]:
    return {REFERENCE / "flags.md": flags_page(), REFERENCE / "metrics.md": metrics_page()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
