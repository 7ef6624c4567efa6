"""Embeddings and reranking through HTTP: python -m benchmarks.embeddings speed | accuracy

`speed` embeds the same passages on our mesh and on other servers, which take turns. For llama.cpp, start
`llama-server -m FILE --embeddings` with several values of -ub and -np, and name each as a peer: the best one counts.

`accuracy` compares our results with those of sentence-transformers. Texts are cut from this project's manual.
"""

import asyncio
import base64
import random
import statistics
import time
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import cyclopts
import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.mesh import running_mesh
from draftmesh.shared.model_files import open_model

Floats = NDArray[np.float32]

MANUAL = Path(__file__).parents[1] / "docs"
QUERIES = ["How do I load a corpus?", "which GPUs are supported", "Redis", "What happens when a worker dies?"]
ODD_TEXTS = [
    "a",
    "?!",
    "0123456789 " * 8,
    "the " * 100,
    "Der Zug nach München fährt heute zwanzig Minuten später ab.",
    "Поезд в Москву отправляется завтра утром.",
    "明天的会议改到下午三点。",
    "غدا سيكون الطقس حارا",
    "🙂 naïve café\r\n\ttabs",
]

app = cyclopts.App(help=__doc__)


def passages(model: str, count: int, shortest: int, longest: int) -> list[str]:
    """Returns different stretches of the manual, with about this many tokens each."""
    text = " ".join(" ".join(path.read_text().split()) for path in sorted(MANUAL.glob("guide/*.md")))
    offsets = open_model(model).tokenizer(control_tokens=False).encode(text, add_special_tokens=False).offsets
    rng = random.Random(0)
    firsts = rng.sample(range(len(offsets) - longest), count)
    return [text[offsets[first][0] : offsets[first + rng.randint(shortest, longest) - 1][1]] for first in firsts]


async def _post(session: aiohttp.ClientSession, url: str, **fields: Any) -> Any:
    async with session.post(url, json=fields) as response:
        if response.status != 200:
            raise SystemExit(f"{url} answered {response.status}: {await response.text()}")
        return msgspec.json.decode(await response.read())


async def _embed(url: str, texts: list[str], batch: int, clients: int) -> tuple[Floats, int, float]:
    """Returns the vectors, the server's count of tokens, and the seconds. Like OpenAI's client, it takes base64."""
    slots = asyncio.Semaphore(clients)

    async def send(part: list[str]) -> Any:
        async with slots:
            return await _post(session, f"{url}/v1/embeddings", input=part, encoding_format="base64")

    async with aiohttp.ClientSession() as session:
        started_s = time.perf_counter()
        answers = await asyncio.gather(*(send(texts[first : first + batch]) for first in range(0, len(texts), batch)))
        seconds = time.perf_counter() - started_s
    items = [item for answer in answers for item in sorted(answer["data"], key=lambda item: item["index"])]
    vectors = np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])
    return vectors, sum(answer["usage"]["prompt_tokens"] for answer in answers), seconds


async def _rerank(url: str, documents: list[str]) -> Floats:
    async with aiohttp.ClientSession() as session:
        answers = [await _post(session, f"{url}/v1/rerank", query=query, documents=documents) for query in QUERIES]
    ranked = (sorted(answer["results"], key=lambda result: result["index"]) for answer in answers)
    return np.array([[result["relevance_score"] for result in results] for results in ranked], np.float32)


def _cosines(first: Floats, second: Floats) -> NDArray[np.float64]:
    a, b = (each / np.linalg.norm(each.astype(np.float64), axis=1, keepdims=True) for each in (first, second))
    cosines: NDArray[np.float64] = (a * b).sum(axis=1)
    return cosines


@app.command
def speed(
    model: str,
    *,
    peer: dict[str, str] | None = None,
    count: int = 1000,
    batch: int = 100,
    clients: int = 1,
    rounds: int = 3,
    instruction_set: str | None = None,
) -> None:
    """Passages a second, for passages of about 200 tokens.

    Parameters
    ----------
    peer
        Other servers of the same file, as --peer.NAME URL.
    batch
        The passages in one request.
    clients
        The requests that are under way at once.
    """
    texts = passages(model, count, 158, 238)
    with running_mesh(model, *(["--instruction-set", instruction_set] if instruction_set else [])) as mesh:
        urls = {"draftmesh": mesh.url, **(peer or {})}
        speeds: dict[str, list[float]] = {name: [] for name in urls}
        vectors, tokens = {}, {}
        for url in urls.values():
            asyncio.run(_embed(url, texts[:8], batch, clients))
        for turn in range(rounds):
            for name in list(urls)[:: -1 if turn % 2 else 1]:
                vectors[name], tokens[name], seconds = asyncio.run(_embed(urls[name], texts, batch, clients))
                speeds[name].append(count / seconds)
                print(f"Round {turn + 1}, {name}: {seconds:.1f} s", flush=True)
    print("| Server | Passages/s | Ours against it, median round | Tokens a passage | Least cosine to ours |")
    print("|---" * 5 + "|")
    for name, own in speeds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(speeds["draftmesh"], own, strict=True))
        cosine = _cosines(vectors[name], vectors["draftmesh"]).min()
        mean = statistics.harmonic_mean(own)
        print(f"| {name} | {mean:.1f} | {ratio:.2f} | {tokens[name] / count:.0f} | {cosine:.5f} |")


@app.command
def accuracy(
    model: str,
    *,
    gguf: Annotated[tuple[str, ...], cyclopts.Parameter(consume_multiple=True)] = (),
    count: int = 100,
) -> None:
    """The worst text's distance from sentence-transformers, unquantized and with --quantize q8_0.

    Parameters
    ----------
    gguf
        Files that were converted from the model, to compare as well.
    """
    import sentence_transformers

    files = open_model(model)
    reranks, longest = files.task == "rerank", min(files.encoder.max_length, 512) - 32
    texts = [*ODD_TEXTS, *QUERIES, *passages(model, count // 2, 3, 30), *passages(model, count // 2, 30, longest)]
    if reranks:
        pairs = [(query, text) for query in QUERIES for text in texts]
        expected = sentence_transformers.CrossEncoder(model).predict(pairs, batch_size=4).reshape(len(QUERIES), -1)
    else:
        expected = sentence_transformers.SentenceTransformer(model).encode(texts, batch_size=4)
    variants = {"unquantized": [model], "--quantize q8_0": [model, "--quantize", "q8_0"]}
    for name, arguments in (variants | {Path(path).name: [path] for path in gguf}).items():
        with running_mesh(*arguments) as mesh:
            if reranks:
                errors = np.abs(asyncio.run(_rerank(mesh.url, texts)) - expected)
                figures = (
                    f"greatest error {errors.max():.6f}, in scores from {expected.min():.2f} to {expected.max():.2f}"
                )
            else:
                cosines = _cosines(asyncio.run(_embed(mesh.url, texts, len(texts), 1))[0], expected)
                figures = f"least cosine {cosines.min():.7f}, median {np.median(cosines):.7f}"
        print(f"{model}, {name}: {figures}, over {len(texts)} texts", flush=True)


if __name__ == "__main__":
    app()
