"""The plug-ins in the real engines. Run it where one of them and ./drafter are installed:

pytest --noconftest tests/engines/check_engines.py -k vllm
"""

import sys
import time
from array import array
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

from draftmesh import Corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_vllm_generates_the_same_text_in_fewer_steps_once_a_corpus_arrives(tmp_path, monkeypatch):
    from vllm import LLM, SamplingParams

    monkeypatch.setenv("DRAFTMESH_CORPORA", str(tmp_path))
    options = {"dtype": "float32", "max_model_len": 256, "enforce_eager": True, "disable_log_stats": False}
    options["kv_cache_memory_bytes"] = 2**28
    prompts, sampling = ["Rain falls because", "def fibonacci(n):"], SamplingParams(temperature=0, max_tokens=48)

    def generate(engine):
        return [list(each.outputs[0].token_ids) for each in engine.generate(prompts, sampling)]

    def accepted():
        return sum(each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens")

    plain = generate(LLM(MODEL, **options))
    proposer = {"method": "custom_class", "model": "draftmesh.engines.vllm.Proposer", "num_speculative_tokens": 6}
    llm = LLM(MODEL, speculative_config=proposer, **options)
    assert generate(llm) == plain
    without = accepted()
    Corpus.build(plain, tmp_path / "answers.sam", tokenizer=llm.get_tokenizer())
    time.sleep(3)
    assert generate(llm) == plain
    print(f"Accepted of {sum(map(len, plain))}: {without} without the corpus, {accepted() - without} with it")
    assert accepted() - without > max(60, without + 20)


def test_sglangs_worker_drafts_a_tree_from_the_whole_prompt_and_a_new_corpus(tmp_path, monkeypatch):
    """Its plug-in loader, NGRAMWorker and Req are real. Its model runner and kernels need a GPU, and are not."""
    for name in ("", ".speculative", ".kvcacheio"):
        monkeypatch.setitem(sys.modules, f"sgl_kernel{name}", MagicMock(__spec__=ModuleSpec("sgl_kernel", None)))
    from sglang.srt.plugins import load_plugins

    monkeypatch.setenv("DRAFTMESH_CORPORA", str(tmp_path))
    load_plugins()
    from sglang.srt.managers.req import Req
    from sglang.srt.runtime_context import get_context
    from sglang.srt.sampling.sampling_params import SamplingParams
    from sglang.srt.speculative.ngram_worker import NGRAMWorker

    get_context().override_server_args(
        speculative_algorithm="NGRAM", speculative_num_draft_tokens=8, device="cpu"
    ).install()
    target = MagicMock(tokenizer=None)
    target.model_runner.model_config.vocab_size = 5000
    worker = NGRAMWorker(get_context().server_args, 0, 0, target)
    prompt = array("q", [1, 2, 3, 4, 1, 2, 5, 6, *range(100, 4000), 1])
    request = Req("a", "", prompt, SamplingParams())
    request.output_ids.append(2)

    class ModelReached(Exception):
        pass

    def paths():
        batch = MagicMock(reqs=[request])
        drafted = SimpleNamespace()

        def stop_before_the_model(batch):
            drafted.tokens, drafted.mask = worker._prepare_draft_tokens(batch)
            raise ModelReached

        monkeypatch.setattr(worker, "_prepare_for_speculative_decoding", stop_before_the_model)
        try:
            worker.forward_batch_generation(batch)
        except ModelReached:
            worker._update_ngram_corpus(batch)
        return [drafted.tokens[row].tolist() for row in np.reshape(drafted.mask, (8, 8)).astype(bool)]

    assert {(2, 3), (2, 5)} <= set(map(tuple, paths()))
    Corpus.build([[*range(3980, 4000), 1, 2, 77, 78]], tmp_path / "new.sam")
    time.sleep(3)
    assert [2, 77, 78] in paths()
    worker.commit_corpus_load("c", worker.add_external_corpus("c", [[1, 2, 3]]))
    assert worker.list_external_corpora() == {"c": 3}
    worker.clear_cache_pool()
