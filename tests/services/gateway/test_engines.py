import msgspec
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.settings import MeshSettings, child_settings
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.shared.external_backends import parse_backends
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import OPERATOR
from draftmesh.shared.wire import GenerateRequest
from tests.harness.engines import MockEngine
from tests.harness.processes import metric_value, until
from tests.harness.scripted import complete, error_of, events


@pytest.fixture
def front(start, tokenizer, aiohttp_server):
    """A gateway before one engine, and the workers that are asked for."""

    async def front(kind, workers=0, ready=True, **traits):
        one, two, three = tokenizer.encode("one two three").ids
        engine = MockEngine(kind, [[one], [two, three], [tokenizer.token_to_id("<|im_end|>")]], tokenizer)
        vars(engine).update(traits)
        server = await aiohttp_server(engine.app)
        client, *scripted = await start(workers=workers, engine=(f"{engine.flavour}={server.make_url('')}",))
        await until(lambda: len(client.app[MODELS].default.pool.ready()) == workers + ready, "the engine to be probed")
        return client, engine, *scripted

    return front


@pytest.mark.parametrize("kind", ["vllm", "sglang", "sglang-incremental"])
async def test_an_engine_serves_alone(front, kind):
    client, engine = await front(kind)
    body = {"prompt": [5, 6, 7], "cache_salt": "mine", "max_tokens": 9, "top_p": 0.5}
    reply = await (await client.post("/v1/completions", json=body, headers={"Authorization": "Bearer k"})).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("one two three", "stop")
    assert (reply["usage"]["completion_tokens"], reply["usage"]["prompt_tokens_details"]) == (4, {"cached_tokens": 2})
    assert metric_value(await (await client.get("/metrics")).text(), "draftmesh_prefix_cache_hits_total") == 2

    [sent] = engine.requests
    fields = sent.get("sampling_params", sent)
    prompt, limit = ("prompt", "max_tokens") if kind == "vllm" else ("input_ids", "max_new_tokens")
    assert (sent[prompt], fields[limit], fields["top_p"], fields["top_k"]) == ([5, 6, 7], 9, 0.5, -1)
    assert sent["cache_salt"] == client.app[MODELS].default.generator.scopes.of(OPERATOR, "mine") != ""
    assert "Authorization" not in engine.headers

    chunks = await events(await complete(client, stream=True, stop="wo"))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "one t"
    assert (await client.post("/flush_cache")).ok

    engine.edit = lambda events: events[:1]
    assert (
        "before the answer was complete" in (await events(await complete(client, stream=True)))[-1]["error"]["message"]
    )
    for code, expected in [(400, 400), (503, 503), (401, 500)]:
        engine.edit = lambda events, code=code: [{"error": {"message": "No.", "code": code}}]
        assert (await complete(client, stream=True)).status == expected


async def test_what_an_engine_lacks_is_refused_by_name(front):
    client, engine = await front("sglang")
    for fields in [
        {"logprobs": 0},
        {"seed": 1},
        {"top_n_sigma": 1},
        {"temperature": 3},
        {"repetition_penalty": 1.1},
        {"top_k": 5, "top_p": 0.5},
        {"stop_token_ids": [3], "ignore_eos": True},
        {"response_format": {"type": "json_object"}},
        {"prediction": {"type": "content", "content": "one"}},
    ]:
        status, error = await error_of(await complete(client, **fields))
        assert (status, error["param"]) == (400, next(iter(fields)))
    assert not engine.requests
    assert (await complete(client, seed=1, top_n_sigma=1, temperature=0)).ok


async def test_what_an_engine_lacks_goes_to_a_worker(front):
    client, engine, worker = await front("vllm", workers=1)
    for fields in [{"seed": 1}] * 3 + [{}] * 2:
        assert (await complete(client, **fields)).ok
    assert (len(worker.requests), len(engine.requests)) == (4, 1)
    worker.healthy = False
    await until(lambda: len(client.app[MODELS].default.pool.ready()) == 1, "a probe")
    assert (await complete(client, seed=1)).status == 503


async def test_a_pod_with_another_tokenizer_does_not_join(front, tiny_chat_model):
    client, _ = await front(
        "vllm", ready=False, tokenizer=open_model(str(tiny_chat_model)).tokenizer(control_tokens=True)
    )
    await until(lambda: "has another tokenizer" in client.app[MODELS].default.pool.unready_reason(), "the probe")
    assert (await complete(client)).status == 503


async def test_a_pod_that_ignores_salts_gets_no_salted_request(front):
    client, engine = await front("sglang", honours_salt=False)
    status, error = await error_of(await complete(client, cache_salt="mine"))
    assert (status, error["param"], engine.requests) == (400, "cache_salt", [])
    assert (await complete(client)).ok


async def test_what_would_end_a_vllm_pod_never_reaches_it(front):
    client, engine = await front("vllm", flush_answer={"success": False})
    for fields in (
        {"logit_bias": dict.fromkeys(range(1025), 1)},
        {"min_tokens": 1, "stop_token_ids": list(range(9, 137))},
    ):
        status, error = await error_of(await complete(client, **fields))
        assert (status, error["param"], engine.requests) == (400, next(iter(fields)), [])
    assert (await complete(client, logit_bias=dict.fromkeys(range(1024), 1), stop_token_ids=list(range(200)))).ok
    assert (await client.post("/flush_cache")).status == 503


def test_the_wire_ignores_unknown_fields():
    newer = {"prompt_ids": [1], "max_tokens": 1, "new": 1, "sampling": {"logits_processors": [{"name": "p", "new": 1}]}}
    assert msgspec.convert(newer, GenerateRequest).prompt_ids == [1]


def test_up_subscribes_the_index_to_engines():
    engines = ("vllm=http://a:8000/,events=tcp://a:5557,replay=tcp://a:5558", "sglang=http://b")
    children = dict(child_settings(MeshSettings(model="m", workers=0, engine=engines), 1, 2, 3))
    assert children["kv-index"].connect == ("tcp://a:5557,replay=tcp://a:5558,pod=a:8000,model=m",)
    assert children["gateway"].engine == engines


@pytest.mark.parametrize(
    "values", [["http://a"], ["tgi=http://a"], ["vllm=http://a/v1"], ["vllm=http://a:x"], ["vllm=http://a"] * 2]
)
def test_a_bad_engine_flag_is_refused(values):
    with pytest.raises(DraftmeshError, match="--engine"):
        parse_backends(values)
