"""Compares the parser with canitoolcall's fixtures: python -m tests.services.gateway.check_formats FIXTURES

FIXTURES is `canitoolcall/_data/fixtures` in that package. Each is parsed whole and a character at a time, and judged by
its soft rule, which ignores white space around text.
"""

import json
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from draftmesh.services.gateway.formats.built_in import BUILT_IN, REASONING_TAGS, THINK
from tests.harness.tool_models import parse

# By a part of the model's name; the first that fits counts.
FORMATS = {
    "V4.1": "deepseek-v4.1",
    "-V4": "deepseek-v4",
    "V3.2": "deepseek-v3.2",
    "V3.1": "deepseek-v3.1",
    "DeepSeek": "deepseek-v3",
    "gemma-4": "gemma-4",
    "GLM": "glm",
    "gpt-oss": "harmony",
    "Kimi-K3": "kimi-k3",
    "Kimi": "kimi-k2",
    "Llama-4": "llama-4",
    "Llama": "llama-3",
    "Mistral-7B": "mistral-list",
    "mistralai": "mistral",
    "Qwen3.": "qwen-xml",
    "Qwen3-Coder": "qwen-xml",
    "Qwen3": "hermes",
}


def format_of(model):
    name = next(name for part, name in FORMATS.items() if part in model)
    own = {"gemma-4": REASONING_TAGS[0], "mistral": THINK if "2506" in model else REASONING_TAGS[1]}
    return replace(BUILT_IN[name], reasoning=BUILT_IN[name].reasoning or own.get(name, THINK))


def verdict(fixture, default_prompt):
    format, raw = format_of(fixture["models"][0]), fixture["raw_output"]
    prompt = fixture.get("generation_prompt", default_prompt) or ""
    options = {
        "functions": [tool["function"] for tool in fixture["tools"]],
        "in_reasoning": prompt.rstrip().endswith(format.reasoning.open.rstrip()),
    }
    reasoning, text, calls, is_complete = whole = parse(format, [raw], **options)
    if parse(format, [*raw, ""], **options) != whole:
        return "depends on the chunks"
    wanted = fixture.get("expected")
    if calls and not is_complete:
        return "streamed a call that was never finished"
    if not wanted:
        return "made a call" if calls else "pass"
    if [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls] != wanted["tool_calls"]:
        return "other calls"
    texts = [(wanted.get(key) or "").strip() for key in ("reasoning_content", "content")]
    return "pass" if [reasoning.strip(), text.strip()] == texts else "other text"


def main(folder):
    counts = Counter()
    for path in sorted(Path(folder).glob("*/*.jsonl")):
        family = json.loads(path.with_name("family.json").read_text())
        prompts = {model["repo"]: model.get("default_generation_prompt") for model in family["reference_models"]}
        for fixture in map(json.loads, path.read_text().split("\n")[:-1]):
            counts[result := verdict(fixture, prompts.get(fixture["models"][0]))] += 1
            if result != "pass":
                print(f"{fixture['id']}: {result}")
    print(dict(counts))


if __name__ == "__main__":
    main(sys.argv[1])
