"""Who used how much, who may see that, and what drafts saved."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from draftmesh.cli.stats import stats as stats_command
from draftmesh.mesh.console import MeshConsole
from draftmesh.services.gateway import stats as stats_module
from draftmesh.services.gateway.stats import TenantStats
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.tally import Tally
from draftmesh.shared.wire import UNDRAFTED, Step
from tests.harness.scripted import CORPUS, MODEL, PROMPT

ZELDA, YURI, ADMIN = (f"hush-{number}-0123456789" for number in range(3))
SCRIPT = [
    Step(tokens=[91], sources=[UNDRAFTED], saved_s={"lookup": -0.25}),
    Step(
        tokens=[91, 92, 93, 94, 95],
        sources=[CORPUS] * 4 + [UNDRAFTED],
        drafted=[CORPUS] * 4 + [PROMPT],
        corpora={0: "manual", 1: "manual", 2: "manual", 3: "faq"},
        saved_s={"corpus": 4.0, "prompt": -0.5, "lookup": -0.25},
        finish_reason="length",
    ),
]


async def test_the_admin_sees_each_tenant_and_a_tenant_only_itself(start, tiny_chat_model, tmp_path, capsys):
    (tmp_path / "keys").write_text(f"zelda {ZELDA}\nyuri {YURI}\n")
    client, worker = await start(model=tiny_chat_model, api_keys_file=str(tmp_path / "keys"), admin_key=ADMIN)
    worker.script = SCRIPT
    with capture_logs() as lines:
        for key in ZELDA, ZELDA, YURI, ADMIN:
            await (await client.post("/v1/completions", json={"prompt": "say"}, headers={"x-api-key": key})).read()
        texts = [await (await client.get("/v1/stats", headers={"x-api-key": key})).text() for key in (ZELDA, ADMIN)]
    zelda, admin = map(json.loads, texts)
    assert (zelda["by_tenant"], "yuri" in texts[0]) == ({}, False)
    assert zelda["saved_by_source"] == {"corpus": 8, "prompt": -1, "lookup": -1}
    assert zelda["saved_by_corpus"] == {"manual": 6, "faq": 2}
    assert admin["saved_by_corpus"] == {"manual": 3, "faq": 1}
    shown = admin["by_tenant"]["zelda"]
    assert (shown["output_tokens"], shown["request_seconds"]) == (12, zelda["request_seconds"])
    assert 0 < shown["busy_seconds"] < shown["request_seconds"]
    assert "manual" not in json.dumps(shown)
    metrics = await (await client.get("/metrics")).text()
    assert not [name for name in ("zelda", "yuri", "admin", "tenant", "manual") if name in metrics]

    async def printed(key):
        capsys.readouterr()
        await asyncio.to_thread(stats_command, url=str(client.make_url("")), api_key=key)
        return "\n".join(" ".join(line.split()) for line in capsys.readouterr().out.splitlines())

    text = await printed(ADMIN)
    for row in f"(admin) {MODEL} 1 3 6 66.7%", f"yuri {MODEL} 1 3 6 66.7%", f"zelda {MODEL} 2 6 12 66.7%":
        assert row in text
    text = await printed(ZELDA)
    for words in (
        "per stream",
        "all together",
        "saved the workers about 6.0 s",
        "prompt 0 0.0% -1.00 s",
        "faq 2 16.7% 2",
    ):
        assert words in text
    assert "Tenant" not in text

    console = MeshConsole("text")
    for line in lines:
        console.show("gateway", json.dumps(line | {"level": line["log_level"]}).encode())
    shown = [line.split() for line in capsys.readouterr().err.splitlines()]
    assert [line[1:3] for line in shown] == [[name, "POST"] for name in ("zelda", "zelda", "yuri", "(admin)")]
    assert "manual" not in str(lines)


def test_overlapping_requests_are_busy_only_once_and_idle_time_never_counts(monkeypatch):
    clock = iter([0, 2, 3, 10, 100, 101])
    monkeypatch.setattr(stats_module, "time", SimpleNamespace(time=lambda: 0, monotonic=lambda: next(clock)))
    stats = TenantStats()
    with stats.generating("ann", "a"), stats.generating("bob", "b"):
        stats.add("bob", "b", Tally(requests=1))
    with stats.generating("ann", "b"):
        stats.add("ann", "b", Tally(requests=1))
    selections = (OPERATOR, None), (OPERATOR, "b"), ("ann", None), ("bob", None), ("bob", "a")
    assert [stats.of(*each).busy_seconds for each in selections] == pytest.approx([11, 2, 11, 1, 0])
