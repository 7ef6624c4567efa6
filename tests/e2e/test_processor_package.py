"""The example package, installed with pip and called through `draftmesh up`."""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch
import transformers

from tests.harness.models import transformers_logits
from tests.harness.processes import Service, until_healthy

EXAMPLE = Path(__file__).parents[2] / "examples" / "typical_sampler"
PROMPT = [50, 60, 70]


def install(folder):
    source = shutil.copytree(EXAMPLE, folder / "source")  # A build leaves files beside its source.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", source], check=True)
    return folder / "site"


async def test_an_installed_and_allowed_processor_decides_the_output(tiny_chat_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(await asyncio.to_thread(install, tmp_path)), prepend=os.pathsep)
    flags = ["--model", tiny_chat_model, "--data-dir", tmp_path / "data", "--kv-cache-gb", 0.01, "--fixed-draft"]
    with Service(tmp_path, "up", *flags, "--allow-processor", "typical", "--allow-processor", "no_repeat_ngram") as up:
        # With so little mass, only the most typical token is left.
        tokens, warper = list(PROMPT), transformers.TypicalLogitsWarper(1e-6)
        for _ in range(12):
            logits = torch.tensor(transformers_logits(tiny_chat_model, [tokens])[0][-1:])
            tokens.append(int(warper(None, logits).argmax()))
        await until_healthy(up)

        async with openai.AsyncOpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0) as client:

            async def complete(name, **args):
                extra = {"logits_processors": [{"name": name, "args": args}], "ignore_eos": True}
                reply = await client.completions.create(
                    model=str(tiny_chat_model), prompt=PROMPT, max_tokens=12, logprobs=0, extra_body=extra
                )
                return reply.choices[0].logprobs.token_logprobs

            logprobs = await complete("typical", mass=1e-6)
            with pytest.raises(openai.BadRequestError, match="Bad arguments for the processor typical"):
                await complete("typical", mass=2)
            with pytest.raises(openai.BadRequestError, match="allowed are: no_repeat_ngram, recent_penalties, typical"):
                await complete("atypical")

    rows = torch.tensor(transformers_logits(tiny_chat_model, [tokens])[0]).log_softmax(1)[len(PROMPT) - 1 : -1]
    assert logprobs == pytest.approx(rows[range(12), tokens[len(PROMPT) :]].tolist(), abs=1e-4)
