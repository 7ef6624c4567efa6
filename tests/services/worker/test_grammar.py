import json
import shutil

import msgspec
import pytest
from tokenizers import Tokenizer

from draftmesh.cython_ext.draft.source_names import SOURCES
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.api.requests import ResponseFormat
from draftmesh.services.gateway.formats.built_in import PROMPTED
from draftmesh.services.gateway.formats.tools import plan_tool_use
from draftmesh.services.gateway.generation.tools import Tool
from draftmesh.services.gateway.prompt.grammar import Answer, grammar_for
from draftmesh.services.worker.engine.engine import load_engine
from draftmesh.services.worker.sampling import grammar as grammar_module
from draftmesh.services.worker.sampling.grammar import GrammarCompiler
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.wire import GenerateRequest, Grammar
from tests.harness.models import output_of, run_engine

GRAMMAR = SOURCES.index("grammar")
SCHEMA = {
    "type": "object",
    "properties": {
        "name of the lighthouse": {"type": "string", "maxLength": 12},
        "lamps_in_use": {"type": "array", "items": {"$ref": "#/$defs/lamp"}, "minItems": 2, "maxItems": 4},
    },
    "required": ["name of the lighthouse", "lamps_in_use"],
    "additionalProperties": False,
    "$defs": {"lamp": {"enum": [{"colour of the glass": "red"}, {"colour of the glass": "grün 🙂"}, None]}},
}


def grammar_of(schema):
    form = json.dumps({"type": "json_schema", "json_schema": {"schema": schema}})
    return grammar_for(msgspec.json.decode(form, type=ResponseFormat).read(), None, Answer(PROMPTED, {}))


def request(schema=SCHEMA, **fields):
    return GenerateRequest(**{"prompt_ids": [5, 6, 7], "max_tokens": 120, "grammar": grammar_of(schema)} | fields)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.from_file(str(smollm / "tokenizer.json"))


@pytest.fixture(scope="module")
def engine(tiny_model, smollm, tokenizer):
    folder = tiny_model(vocab_size=tokenizer.get_vocab_size() + 5)  # Real models pad their vocabularies too.
    shutil.copy(smollm / "tokenizer.json", folder)
    return load_engine(
        open_model(str(folder)), EngineSettings(fixed_draft=True, draft_tokens=12, kv_cache_gb=0.01, threads=1)
    )


def test_a_random_model_follows_the_schema_with_and_without_drafts(engine, tokenizer):
    plain = run_engine(engine, [request(seed=seed, speculation=False) for seed in range(4)])
    drafted = run_engine(engine, [request(seed=seed) for seed in range(4)])
    assert list(map(output_of, plain)) == list(map(output_of, drafted))
    for frames in drafted:
        assert frames[-1].finish_reason == "stop"
        name, lamps = json.loads(tokenizer.decode(output_of(frames))).values()
        assert len(name) <= 12
        assert 2 <= len(lamps) <= 4
        assert all(lamp in SCHEMA["$defs"]["lamp"]["enum"] for lamp in lamps)
        assert sum(frame.drafted.count(GRAMMAR) for frame in frames) > 8
        assert all(frame.sources.count(GRAMMAR) == frame.drafted.count(GRAMMAR) for frame in frames)


def test_drafting_goes_on_behind_the_forced_tokens(engine):
    [first] = run_engine(engine, [request(seed=1, speculation=False)])
    [frames] = run_engine(engine, [request(seed=1, prediction_ids=output_of(first), scope="behind")])
    assert output_of(frames) == output_of(first)
    assert frames[0].sources[0] == GRAMMAR
    assert frames[0].sources[frames[0].sources.count(GRAMMAR)] not in (GRAMMAR, -1)


def test_forbidden_guesses_are_not_verified(engine, tokenizer):
    prose = tokenizer.encode("one two three " * 8).ids
    fields = {"prompt_ids": prose, "max_tokens": 4, "scope": "pruned"}
    [free] = run_engine(engine, [request(grammar=None, **fields)])
    [bound] = run_engine(engine, [request({"type": "boolean"}, **fields | {"scope": "other"})])
    assert free[0].drafted
    assert not bound[0].drafted


def test_output_resumes_and_is_cut_anywhere(engine):
    [whole] = map(output_of, run_engine(engine, [request(seed=3)]))
    cuts = range(1, len(whole), 5)
    resumed = run_engine(engine, [request(seed=3, output_ids=whole[:cut]) for cut in cuts])
    assert list(map(output_of, resumed)) == [whole[cut:] for cut in cuts]
    limited = run_engine(engine, [request(seed=3, max_tokens=cut) for cut in cuts])
    assert list(map(output_of, limited)) == [whole[:cut] for cut in cuts]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "format": "no-such"}, "no-such"),
        ({"type": "string", "pattern": "("}, "unclosed group, in the pattern"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"$ref": "#"}, "enforced"),
        ({"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(1000)}}, "items"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(engine, schema, cause):
    with pytest.raises(DraftmeshError, match=cause) as refusal:
        engine.admit(request(schema), print)
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")


def test_an_oversized_grammar_is_refused(engine):
    with pytest.raises(DraftmeshError, match="exceeds"):
        engine.admit(request(grammar=Grammar(" " * (3 << 20), "tools")), print)


@pytest.fixture(scope="module")
def compiler(tiny_chat_model):
    return grammar_module.GrammarCompiler(open_model(str(tiny_chat_model)), 259, frozenset({2}))


def test_a_grammar_is_compiled_once_for_each_scope(compiler, monkeypatch):
    compiled, matcher = [], grammar_module.LLMatcher
    monkeypatch.setattr(grammar_module, "LLMatcher", lambda *a, **k: compiled.append(a) or matcher(*a, **k))
    first, second, _ = (compiler.start(grammar_of({"const": "ab"}), [], scope) for scope in ("x", "x", "y"))
    assert len(compiled) == 2
    whole = first.forced()
    first.advance(whole[0])
    assert second.forced() == whole


def test_a_schemas_error_keeps_its_cause(compiler):
    with pytest.raises(DraftmeshError, match=r"cannot be enforced: .*look-around"):
        compiler.start(grammar_of({"type": "string", "pattern": "a(?=b)"}), [])


@pytest.mark.parametrize("odd", [{"type": "array", "uniqueItems": True}, {"type": "string", "pattern": "a(?=b)"}])
def test_what_cannot_be_enforced_fails_only_a_strict_tool(compiler, tiny_chat_model, odd):
    def start(strict):
        functions = [
            {"name": "a", "parameters": {"properties": {"x": {"type": "integer"}}, "required": ["x"]}},
            {"name": "b", "parameters": {"properties": {"x": odd}}, "strict": strict},
        ]
        tools = msgspec.json.decode(
            json.dumps([{"type": "function", "function": f} for f in functions]), type=list[Tool]
        )
        return compiler.start(grammar_for(None, plan_tool_use(tools, "required", True), Answer(PROMPTED, {})), [])

    encode = open_model(str(tiny_chat_model)).tokenizer(control_tokens=False).encode
    calls = {("a", '{"x": 1}'): True, ("a", "{}"): False, ("b", "{}"): True}
    state = start(strict=False)
    assert {
        call: state.allows(encode('{{"name": "{}", "arguments": {}}}'.format(*call)).ids) for call in calls
    } == calls
    with pytest.raises(DraftmeshError, match="cannot be enforced"):
        start(strict=True)


def test_an_integer_that_no_double_holds_is_exact(engine, tokenizer):
    large = 2**53 + 1
    for schema in {"const": large}, {"type": "integer", "enum": [large]}:
        [frames] = run_engine(engine, [request(schema)])
        assert tokenizer.decode(output_of(frames)) == str(large)
    bounded = {"type": "integer", "minimum": large, "maximum": large}
    [frames] = run_engine(engine, [request({"type": "object", "properties": {"id": bounded}, "required": ["id"]})])
    assert json.loads(tokenizer.decode(output_of(frames))) == {"id": large}


def test_a_nodes_mask_does_not_depend_on_the_nodes_before_it(smollm, tokenizer):
    compiler = GrammarCompiler(open_model(str(smollm)), tokenizer.get_vocab_size(), frozenset({2}))
    grammar = Grammar('start: "a" WORD "1" | "b" WORD "2"\nWORD: /[x-z]+/', "p")
    paths = [[tokenizer.token_to_id(letter) for letter in text] for text in ("ax", "bx", "ax", "")]
    expected = [compiler.start(grammar, path).bitmask() for path in paths]
    assert compiler.start(grammar, []).bitmasks_after(paths) == expected
    assert expected[0] != expected[1]


def test_a_grammar_that_becomes_too_costly_fails_only_a_request_that_was_promised_it(compiler, tiny_chat_model):
    source = 'start: /[ax]{8}/ "b" (' + " | ".join(f'"c{i}" "d"' for i in range(2500)) + ")"
    ids = open_model(str(tiny_chat_model)).tokenizer(control_tokens=False).encode("aaaaaaaab").ids

    def mask_after(grammar):
        state = compiler.start(grammar, [])
        for token in ids:
            state.advance(token)
        return state.bitmask()

    assert set(mask_after(Grammar(source, "tools", optional=True))) == {255}
    with pytest.raises(DraftmeshError, match="items"):
        mask_after(Grammar(source, "tools"))


def test_a_grammar_that_does_not_compile_gives_way_to_its_fallback(compiler):
    state = compiler.start(Grammar("start: missing", "tools", fallback='start: "a"'), [])
    assert len(state.forced()) == 1
