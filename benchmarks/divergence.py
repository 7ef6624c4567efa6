"""How far our logits and llama.cpp's are from a GGUF's exact ones: python -m benchmarks.divergence MODEL.gguf LOGITS

LOGITS is what `llama-perplexity -m MODEL.gguf -f TEXT --save-all-logits LOGITS` writes: the tokens of each chunk of the
text, and log-probabilities for its second half. The reference is transformers in float32, on the dequantized weights.

On SmolLM2-1.7B Q4_K_M and Zen 5, our mean KL is 0.0024 over 510 tokens of news, with `-c 512 --chunks 2`. llama.cpp's
is 0.0090 on the first half of them.
"""

from pathlib import Path

import cyclopts
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from draftmesh.services.worker.runners.batch import Batch, pages_for
from draftmesh.services.worker.runners.select import load_model
from draftmesh.services.worker.settings import EngineSettings
from draftmesh.services.worker.weights import open_weights
from draftmesh.shared.model_files import open_model
from draftmesh.shared.model_files.base import ModelFiles

FLOOR = 16  # llama.cpp's file cuts log-probabilities off this far below the best, so the same is done to the others.


def read_peer(path: Path) -> tuple[NDArray, NDArray]:
    """Reads llama.cpp's tokens, [chunk, position], and log-probabilities, [chunk, scored position, vocabulary]."""
    data = path.read_bytes().removeprefix(b"_logits_")
    length, vocab_size, chunks = np.frombuffer(data, np.int32, 3).tolist()
    tokens = np.frombuffer(data, np.int32, chunks * length, 12).reshape(chunks, length)
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocab_size + vocab_size % 2)])
    rows = np.frombuffer(data, row, offset=12 + tokens.nbytes).reshape(chunks, -1)
    return tokens, rows["least"][..., None] + rows["scale"][..., None] * rows["steps"][..., :vocab_size]


def exact_network(files: ModelFiles) -> torch.nn.Module:
    weight_files, fields = open_weights(files), dict(files.config)
    network = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**fields)).float()
    for name, parameter in network.named_parameters():
        parameter.data = torch.from_numpy(weight_files.read(name, *parameter.shape).values().astype(np.float32))
    weight_files.check_all_read()
    return network


def floored(logits: NDArray) -> torch.Tensor:
    logprobs = torch.tensor(logits, dtype=torch.float64).log_softmax(-1)
    return logprobs.maximum(logprobs.amax(-1, keepdim=True) - FLOOR)


def main(model: str, logits: Path) -> None:
    files = open_model(model, weights=True)
    chunks, peer = read_peer(logits)
    length = chunks.shape[1]
    ours, network = load_model(files, EngineSettings(max_batch_tokens=length)), exact_network(files)
    scored, pages = slice(length // 2, length - 1), range(pages_for(length))
    divergences: dict[str, list[torch.Tensor]] = {"draftmesh": [], "llama.cpp": []}
    for tokens, theirs in zip(chunks.tolist(), peer, strict=True):
        batch = Batch(len(pages))
        batch.add(pages, 0, tokens, outputs=length)
        with torch.inference_mode():
            exact = network(torch.tensor([tokens])).logits[0, scored].numpy()
        chances = torch.tensor(exact, dtype=torch.float64).softmax(-1)
        for name, logprobs in (
            ("draftmesh", floored(ours.run(batch).logits[scored])),
            ("llama.cpp", torch.tensor(theirs)),
        ):
            divergences[name].append((chances * (floored(exact) - logprobs)).sum(-1))
    for name, parts in divergences.items():
        each = torch.cat(parts)
        print(f"{name}: mean KL {each.mean():.6f} \u00b1 {each.std() / len(each) ** 0.5:.6f} over {len(each)} tokens")


if __name__ == "__main__":
    cyclopts.run(main)
