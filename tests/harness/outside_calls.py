"""The answers with tool calls that the package canitoolcall has collected from real models and their templates."""

import json
from dataclasses import replace
from importlib.resources import files

from draftmesh.services.gateway.formats.built_in import BUILT_IN, REASONING_TAGS, THINK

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


def outside_calls():
    """Each fixture, with its `format`, its `functions`, and whether it starts `in_reasoning`."""
    for path in sorted((files("canitoolcall") / "_data/fixtures").glob("*/*.jsonl")):
        family = json.loads(path.with_name("family.json").read_text())
        prompts = {model["repo"]: model.get("default_generation_prompt") for model in family["reference_models"]}
        for fixture in map(json.loads, path.read_text().split("\n")[:-1]):
            format = format_of(fixture["models"][0])
            prompt = fixture.get("generation_prompt", prompts.get(fixture["models"][0])) or ""
            yield fixture | {
                "format": format,
                "functions": [tool["function"] for tool in fixture["tools"]],
                "in_reasoning": prompt.rstrip().endswith(format.reasoning.open.rstrip()),
            }
