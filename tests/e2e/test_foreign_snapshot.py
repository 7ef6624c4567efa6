import json

from tokenizers import Tokenizer, models

from tests.harness.mesh import MODEL_NAME
from tests.harness.processes import run_command, until


async def test_another_tokenizers_snapshot_is_refused_and_serving_goes_on(mesh, openai_client, tmp_path):
    async def answer():
        question = [{"role": "user", "content": "Hi"}]
        reply = await openai_client.chat.completions.create(model=MODEL_NAME, messages=question, seed=0, max_tokens=8)
        return reply.choices[0].message.content

    before = await answer()
    Tokenizer(models.BPE({"a": 0, "b": 1}, [])).save(str(tmp_path / "tokenizer.json"))
    corpus = tmp_path / "corpus.jsonl"
    corpus.write_text(json.dumps({"text": "abba"}))
    flags = ["--model", tmp_path, "--served-model-name", MODEL_NAME, "--data-dir", mesh.data_dir]
    result = await run_command("ingest", corpus, "--name", "foreign", *flags)

    def complaints():
        return [line for line in (result.stderr + mesh.worker.log()).splitlines() if "tokenizer" in line]

    assert "foreign" in (await until(complaints, "the refusal"))[0]
    assert "Traceback" not in result.stderr + mesh.worker.log()
    assert await answer() == before
