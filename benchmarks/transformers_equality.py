"""How often drafts change a greedy answer in transformers: python -m benchmarks.transformers_equality PROMPTS

The manual's figures are for 48 tokens of spec-bench.jsonl, with AVX2. Twelve prompts are too few to rank the methods.
"""

from collections import Counter
from pathlib import Path

import cyclopts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.mesh import SMOLLM
from draftmesh.engines.transformers import Speculate
from draftmesh.simulator.request_log import read_prompts

DRAFT_TOKENS = 10


def main(
    prompts: Path,
    *,
    model: str = SMOLLM,
    dtypes: tuple[str, ...] = ("bfloat16", "float32"),
    count: int = 12,
    max_prompt_chars: int = 200,
    max_tokens: int = 48,
) -> None:
    """Takes `count` prompts, evenly spaced among the short ones. Drafts have a fixed size, so no timing matters."""
    short = [prompt for prompt in read_prompts(prompts) if len(prompt) <= max_prompt_chars]
    chosen = short[:: max(1, len(short) // count)][:count]
    tokenizer = AutoTokenizer.from_pretrained(model)
    print("| dtype | Variant | Answers equal to plain `generate`'s |\n|---|---|---|")
    for dtype in dtypes:
        network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        variants = {
            "prompt lookup": {"prompt_lookup_num_tokens": DRAFT_TOKENS},
            "Speculate": {"custom_generate": Speculate(draft_tokens=DRAFT_TOKENS)},
        }
        equal: Counter[str] = Counter()
        for prompt in chosen:
            chat = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            greedy = {**inputs, "max_new_tokens": max_tokens, "do_sample": False}
            plain = network.generate(**greedy)
            for name, options in variants.items():
                # Prompt lookup may run past max_new_tokens, which is no change of the answer.
                equal[name] += torch.equal(network.generate(**greedy, **options)[:, : plain.shape[1]], plain)
        for name in variants:
            print(f"| {dtype} | {name} | {equal[name]} of {len(chosen)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
