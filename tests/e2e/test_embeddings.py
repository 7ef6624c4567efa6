"""Real embedding and reranking models, from their files to the gateway's answer, against sentence-transformers."""

import json
import os
import random
import re
import runpy
import sys
import tarfile
from contextlib import AsyncExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers
from aiohttp.test_utils import TestClient, TestServer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors

from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway import app as gateway_app
from draftmesh.services.gateway.api.state import MODELS
from draftmesh.services.gateway.settings import GatewaySettings
from draftmesh.services.worker import app as worker_app
from draftmesh.services.worker.settings import WorkerSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.service import OWN_URL
from tests.harness.processes import free_port, until

MINILM, E5, MARCO = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "",
    "  Caf\u00e9 or cafe\u0301? \u0130stanbul, STRASSE, \ufb01ve \u2460\uff21\u00a0\u200b\x00 \r\n",
    "\u4f60\u597d\uff0c\u4e16\ud55c\uad6d\uc5b4 \u0939\u093f\u0928\u094d\u0926\u0940 \u0639\u0631\u0628\u064a",
    "A title [SEP] <s> an <mask> abstract [MASK] ##ing \u2581 \U0001f469\u200d\U0001f467 " + "x" * 120,
    Path(random.__file__).read_text()[:2400],  # This is longer than any of the models' limits.
]


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """Idle threads spin, which on texts as short as these costs more than the work."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def folder_of(name):
    return open_model(name, weights=True).path


@cache
def expected_vectors(name):
    return st.SentenceTransformer(str(folder_of(name))).encode(TEXTS, batch_size=1)


@pytest.fixture
async def serve(tmp_path):
    """Runs a real worker and a gateway in this process, and returns a function that posts to the gateway."""

    async def serve(model, **worker_flags):
        flags, port = {"model": str(model), "data_dir": str(tmp_path)}, free_port()
        worker = worker_app.create_app(WorkerSettings(threads=1, **flags | worker_flags))
        worker[OWN_URL] = f"http://127.0.0.1:{port}"
        await stack.enter_async_context(TestServer(worker, port=port))
        gateway = gateway_app.create_app(GatewaySettings(**flags))
        client = await stack.enter_async_context(TestClient(TestServer(gateway)))
        await until(lambda: all(each.pool.ready() for each in gateway[MODELS]), "the worker")

        async def post(path, **body):
            response = await client.post(path, json=body)
            assert response.ok, await response.text()
            return await response.json()

        return post

    async with AsyncExitStack() as stack:
        yield serve


async def vectors_of(post, texts, **fields):
    answer = await post("/v1/embeddings", input=texts, **{"truncate": True} | fields)
    return np.array([entry["embedding"] for entry in answer["data"]], np.float32)


async def scores_of(post, query, documents, **fields):
    results = (await post("/v1/rerank", query=query, documents=documents, truncate=True, **fields))["results"]
    return [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]


@pytest.mark.parametrize("name", [MINILM, E5, MULTILINGUAL])
async def test_vectors_are_those_of_sentence_transformers_alone_and_in_a_batch(serve, name):
    post = await serve(folder_of(name))
    vectors = await vectors_of(post, TEXTS)
    np.testing.assert_allclose(vectors, expected_vectors(name), atol=2e-5)
    assert np.array_equal(await vectors_of(post, TEXTS[2]), vectors[[2]])


async def test_scores_are_those_of_sentence_transformers(serve):
    query = "How many people live in Berlin?"
    expected = st.CrossEncoder(str(folder_of(MARCO))).predict([(query, text) for text in TEXTS], batch_size=1)
    assert expected[0] > 5 > -5 > expected[1:].max()
    np.testing.assert_allclose(await scores_of(await serve(folder_of(MARCO)), query, TEXTS), expected, atol=1e-4)


async def test_dense_modules_and_prompts_as_sentence_transformers_saves_them(serve, tmp_path):
    torch.manual_seed(0)
    modules = [Transformer(str(folder_of(MINILM)), max_seq_length=24), Pooling(384, "cls"), Dense(384, 48), Normalize()]
    model = st.SentenceTransformer(modules=modules, prompts={"query": "Find: ", "document": ""})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    post = await serve(tmp_path / "saved")
    np.testing.assert_allclose(await vectors_of(post, TEXTS), model.encode_document(TEXTS), atol=2e-5)
    np.testing.assert_allclose(await vectors_of(post, TEXTS, input_type="query"), model.encode_query(TEXTS), atol=2e-5)


def save_qwen3(kind, tokenizer, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    config = transformers.Qwen3Config(
        vocab_size=len(tokenizer), num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3, **sizes
    )
    for part in tokenizer, kind(config):
        part.save_pretrained(folder)


async def test_qwen3s_embedding_model_as_sentence_transformers_saves_it(serve, smollm, tmp_path):
    backend = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    end = "<|endoftext|>"  # As Qwen3-Embedding's tokenizer.json does, this one ends each text with the pooled token.
    closing = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, backend.token_to_id(end))])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=False), closing])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=end)
    save_qwen3(transformers.Qwen3Model, tokenizer, tmp_path / "plain")
    modules = [Transformer(str(tmp_path / "plain"), max_seq_length=64), Pooling(32, "lasttoken"), Normalize()]
    model = st.SentenceTransformer(modules=modules, prompts={"query": "Instruct: Find it\nQuery:", "document": ""})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    post = await serve(tmp_path / "saved")
    for kind, encode in ("document", model.encode_document), ("query", model.encode_query):
        np.testing.assert_allclose(await vectors_of(post, TEXTS, input_type=kind), encode(TEXTS), atol=1e-4)


async def test_qwen3s_reranker_as_sentence_transformers_saves_it(serve, smollm, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    tokenizer.chat_template = (
        "{% for m in messages if m.role in ('system', 'query', 'document') %}"
        "<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )
    save_qwen3(transformers.Qwen3ForCausalLM, tokenizer, tmp_path / "plain")
    model = st.CrossEncoder(str(tmp_path / "plain"), prompts={"query": "Judge it."}, default_prompt_name="query")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.predict([("Where?", text) for text in TEXTS[:5]], batch_size=1)
    assert expected.std() > 0.01
    np.testing.assert_allclose(
        await scores_of(await serve(tmp_path / "saved"), "Where?", TEXTS[:5]), expected, atol=1e-4
    )


def smaller_unigram(path):
    """XLM-R's tokenizer.json with its commonest pieces and all single characters, which are a tenth of the whole."""
    tokenizer = json.loads(path.read_bytes())
    *pieces, mask = tokenizer["model"]["vocab"]
    kept = [piece for i, piece in enumerate(pieces) if i < 10_000 or len(piece[0]) == 1]
    tokenizer["model"]["vocab"], tokenizer["added_tokens"][-1]["id"] = [*kept, mask], len(kept)
    return tokenizer


def convert_to_q8_0(source, folders):
    """Runs llama.cpp's converter in this process, which has imported torch already, but with its own `gguf` package."""

    def take_modules():
        names = [name for name in sys.modules if name.partition(".")[0] in ("gguf", "conversion")]
        return {name: sys.modules.pop(name) for name in names}

    installed = take_modules()
    try:
        with mock.patch.dict(os.environ), mock.patch("sys.path", [str(source), *sys.path]):
            for folder in folders:
                with mock.patch("sys.argv", ["", str(folder), "--outtype", "q8_0", "--outfile", f"{folder}.gguf"]):
                    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    finally:
        take_modules()
        sys.modules.update(installed)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder of Q8_0 files from llama.cpp's own converter: `minilm`, `marco`, and `xlmr` with random weights."""
    if not (package := max(Path(sys.prefix, "share/llama-cpp").glob("*.tar.gz"), default=None)):
        pytest.skip("llama.cpp's source package is missing; `make test` downloads it")
    parent = tmp_path_factory.mktemp("converted")
    with tarfile.open(package, "r|gz") as archive:
        for member in archive:
            if re.search(r"llama\.cpp/(convert_hf_to_gguf\.py|conversion/|gguf-py/gguf/)", member.name):
                archive.extract(member, parent, filter="data")
    (parent / "minilm").symlink_to(folder_of(MINILM))
    (parent / "marco").symlink_to(folder_of(MARCO))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = smaller_unigram(folder_of(MULTILINGUAL) / "tokenizer.json")
    vocab_size = len(tokenizer["model"]["vocab"])
    config = transformers.XLMRobertaConfig(vocab_size=vocab_size, type_vocab_size=1, num_labels=1, **sizes)
    transformers.XLMRobertaForSequenceClassification(config).save_pretrained(parent / "xlmr")
    (parent / "xlmr/tokenizer.json").write_text(json.dumps(tokenizer))
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": "<mask>"}
    (parent / "xlmr/tokenizer_config.json").write_text(json.dumps(named))
    [source] = parent.glob("*/vendor/llama.cpp")
    convert_to_q8_0(source, [parent / name for name in ("minilm", "marco", "xlmr")])
    return parent


@pytest.mark.parametrize("source", ["gguf", "safetensors"])
async def test_q8_0_vectors_are_close(serve, converted, source):
    post = await (serve(converted / "minilm.gguf") if source == "gguf" else serve(folder_of(MINILM), quantize="q8_0"))
    # A GGUF does not say that sentence-transformers stops at 256 tokens.
    vectors = await vectors_of(post, TEXTS, truncate_prompt_tokens=256)
    cosines = (vectors * expected_vectors(MINILM)).sum(axis=1)
    assert cosines.min() >= 0.999, cosines
    assert cosines.max() < 0.99999


def test_the_converters_ms_marco_is_refused_for_its_missing_pooler(converted, tmp_path):
    with pytest.raises(DraftmeshError, match="converter dropped its pooler"):
        worker_app.create_app(WorkerSettings(model=str(converted / "marco.gguf"), data_dir=str(tmp_path)))


@pytest.mark.parametrize("name", ["minilm", "xlmr"])
def test_a_ggufs_tokenizer_gives_the_ids_of_tokenizer_json(converted, name):
    rng, blocks = random.Random(0), [(0, 0x250), (0x250, 0xD800), (0x20, 0x21), (0x1F300, 0x1F700), (0xFB00, 0x10000)]
    texts = TEXTS + ["".join(chr(rng.randrange(*rng.choice(blocks))) for _ in range(40)) for _ in range(500)]
    inputs = [*texts, *zip(texts, reversed(texts), strict=True)]
    both = [open_model(str(converted / each)) for each in (f"{name}.gguf", name)]
    ours, theirs = (
        [(each.ids, each.type_ids) for each in files.tokenizer(control_tokens=True).encode_batch(inputs)]
        for files in both
    )
    assert ours == theirs
    assert both[0].tokenizer_fingerprint == both[1].tokenizer_fingerprint
