"""`Speculate` against transformers' own prompt lookup: python -m benchmarks.in_transformers PROMPTS

On two shared virtual cores of an AMD EPYC (Zen 3, AVX2), with SmolLM2-135M-Instruct in float32, on every twentieth
Spec-Bench prompt for up to 96 tokens, timed with the prompt: plain decoding made 12.3 tokens/s, prompt lookup of 10 and
of 2 tokens 11.8 and 10.4, and `Speculate` 13.5. All outputs were equal. There torch takes 61 ms for one row and over
100 for two or more, so most drafts do not pay.
"""

import time
from collections import Counter
from pathlib import Path

import cyclopts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.mesh import SMOLLM
from draftmesh.engines.transformers import Speculate
from draftmesh.simulator.request_log import read_prompts


def main(prompts: Path, *, model: str = SMOLLM, every: int = 20, max_tokens: int = 128) -> None:
    """Times whole calls of `generate`, including the prefill."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    variants = [
        ("plain", {}),
        ("prompt lookup, 10", {"prompt_lookup_num_tokens": 10}),
        ("prompt lookup, 2", {"prompt_lookup_num_tokens": 2}),
        ("Speculate", {"custom_generate": Speculate()}),
    ]
    seconds, tokens, passes, equal = Counter(), Counter(), Counter(), Counter()
    network.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4)
    network.register_forward_hook(lambda *_: passes.update([name]))
    for prompt in read_prompts(prompts)[::every]:
        chat = [{"role": "user", "content": prompt}]
        inputs, outputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"), {}
        for name, options in variants:
            started_s = time.perf_counter()
            outputs[name] = network.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, **options)[
                0
            ].tolist()
            seconds[name] += time.perf_counter() - started_s
            tokens[name] += len(outputs[name]) - inputs["input_ids"].shape[1]
        equal.update(name for name, output in outputs.items() if output == outputs["plain"])
        variants.reverse()
    print("| Variant | Tokens/s | Tokens per pass | Equal to plain |\n|---|---|---|---|")
    for name, count in tokens.items():
        print(
            f"| {name} | {count / seconds[name]:.2f} | {count / passes[name]:.2f} | {equal[name]} of {equal['plain']} |"
        )


if __name__ == "__main__":
    cyclopts.run(main)
