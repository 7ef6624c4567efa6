"""Real coding agents, unmodified, read and edit a file through the gateway: make agents

The model is scripted, and writes Qwen3.5's format.
"""

import asyncio
import json
import os
import subprocess

import pytest

from draftmesh.services.gateway.formats.built_in import BUILT_IN
from tests.harness.scripted import MODEL
from tests.harness.tool_models import steps_of, tool_folder

BEFORE, AFTER = "The harbour is closed.\n", "The harbour is open.\n"
TASK = "Say in notes.txt that it is open."


@pytest.fixture(scope="module")
def smollm(smollm, tmp_path_factory):
    return tool_folder(smollm, tmp_path_factory.mktemp("tools"), "thinking")


@pytest.fixture
async def run(start, tokenizer, tmp_path_factory):
    """Runs a command in a folder with notes.txt. `answer` gives the model's words after its reasoning, for a prompt."""
    client, worker = await start(max_model_len=100_000)
    folder, home = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("home")
    (folder / "notes.txt").write_text(BEFORE)

    async def run(command, answer, **variables):
        prompts = []

        def script(request):
            prompts.append(tokenizer.decode(request.prompt_ids, skip_special_tokens=False))
            return steps_of(
                tokenizer, "I know how.\n</think>\n\n" * prompts[-1].endswith("<think>\n") + answer(prompts[-1])
            )

        worker.script = script
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "PWD": str(folder),
            "OPENAI_API_KEY": "none",
        } | variables
        process = await asyncio.create_subprocess_exec(*command, cwd=folder, env=environment, stdin=subprocess.DEVNULL)
        try:
            assert await asyncio.wait_for(process.wait(), 120) == 0
        finally:
            if process.returncode is None:
                process.kill()
        assert (folder / "notes.txt").read_text() == AFTER
        return prompts

    run.url, run.folder = str(client.make_url("/v1")), folder
    return run


def reading_and_editing(read, edit):
    def answer(prompt):
        if f'"{read[0]}"' not in prompt or f"{edit[1][next(reversed(edit[1]))]}\n</parameter>" in prompt:
            return "Done."
        return BUILT_IN["qwen-xml"].calls.write([edit if BEFORE.strip() in prompt else read])

    return answer


def assert_turns_continue_each_other(prompts):
    *_, first, second, third = (prompt for prompt in prompts if '"parameters"' in prompt)
    assert second.startswith(first + "I know how.")
    assert third.startswith(second + "I know how.")


async def test_codex(run):
    settings = {
        "model": MODEL,
        "model_provider": "draftmesh",
        "model_providers.draftmesh.name": "draftmesh",
        "model_providers.draftmesh.base_url": run.url,
        "analytics.enabled": False,
        "feedback.enabled": False,
        "features.plugins": False,
        "check_for_update_on_startup": False,
    }
    flags = [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
    answer = reading_and_editing(
        ("exec_command", {"cmd": "cat notes.txt"}), ("exec_command", {"cmd": "sed -i s/closed/open/ notes.txt"})
    )
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox=danger-full-access", *flags, TASK]
    assert_turns_continue_each_other(await run(command, answer))


async def test_opencode(run):
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": run.url}, "models": {MODEL: {}}}
    settings = {
        "provider": {"draftmesh": provider},
        "model": f"draftmesh/{MODEL}",
        "autoupdate": False,
        "share": "disabled",
    }
    (run.folder / "opencode.json").write_text(json.dumps(settings))
    path = {"filePath": str(run.folder / "notes.txt")}
    answer = reading_and_editing(("read", path), ("edit", path | {"oldString": "is closed", "newString": "is open"}))
    off = dict.fromkeys(
        (f"OPENCODE_DISABLE_{name}" for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")), "1"
    )
    assert_turns_continue_each_other(await run(["opencode", "run", TASK], answer, **off))


async def test_aider(run):
    flags = [
        "--no-analytics",
        "--no-check-update",
        "--no-show-release-notes",
        "--no-show-model-warnings",
        "--no-git",
        "--yes-always",
    ]
    known = {f"openai/{MODEL}": {"max_input_tokens": 100_000, "litellm_provider": "openai", "mode": "chat"}}
    (run.folder / ".aider.model.metadata.json").write_text(json.dumps(known))  # Otherwise it fetches a list of models.
    command = [
        "aider",
        f"--model=openai/{MODEL}",
        f"--openai-api-base={run.url}",
        *flags,
        f"--message={TASK}",
        "notes.txt",
    ]
    await run(
        command,
        lambda prompt: f"notes.txt\n```\n{AFTER}```" if BEFORE in prompt else "Which?",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )
