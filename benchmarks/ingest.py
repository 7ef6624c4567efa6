"""Time, memory and snapshot size of ingesting source code: python -m benchmarks.ingest FOLDER... --model MODEL

Each distinct Python, C or C++ file is one document, in an order shuffled with a fixed seed, so that a small corpus is a
sample of a large one. Every size is ingested in a fresh process, the way `draftmesh ingest` does it, into a folder
store. Linux only, since memory is read from /proc.

Measured on two shared virtual cores of an AMD EPYC (Zen 4, AVX-512). Memory is the peak above the idle process.

    Tokens                        Time    Memory    Snapshot, bytes a token  Map and validate
    1M                            1.3 s   82 MB     25.7                     0.01 s
    10M                           12.9 s  374 MB    25.5                     0.14 s
    100M, with --scaling          154 s   3,560 MB  28.0                     2.6 s
    61M, with --one-document 200  98 s    2,142 MB  27.2                     1.8 s
"""

import argparse
import json
import multiprocessing
import random
import re
import tempfile
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.services.ingest.finding import find_sources
from draftmesh.services.ingest.publishing import publish_directly
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import CorpusKey

SUFFIXES = {".py", ".pyi", ".c", ".h", ".cc", ".cpp", ".hpp", ".cuh"}
COLUMNS = "| Tokens | Wall, s | Peak above idle, MB | Peak, bytes/token | Snapshot, bytes/token | Map and validate, s |"
SAMPLES, SAMPLE_CHARS = 500, 500


class Result(NamedTuple):
    tokens: int
    wall_s: float
    cpu_s: float
    peak_bytes: int
    snapshot_bytes: int
    map_s: float
    tokens_sha256: str

    def row(self) -> str:
        return (
            f"| {self.tokens:,} | {self.wall_s:.1f} | {self.peak_bytes / 1e6:.0f} "
            f"| {self.peak_bytes / self.tokens:.1f} | {self.snapshot_bytes / self.tokens:.1f} | {self.map_s:.2f} |"
        )


def source_texts(folders: list[Path]) -> Iterator[str]:
    paths = sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in SUFFIXES)
    random.Random(0).shuffle(paths)
    seen = {hash("")}
    for path in filter(Path.is_file, paths):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if hash(text) not in seen and "\0" not in text:
            seen.add(hash(text))
            yield text
    raise SystemExit("The folders hold too little source code for this size; name more.")


def memory_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def ingest(file: Path, model: Path, max_tokens: int) -> Result:
    """Measures one ingest. Its peak memory counts from after the imports, so it includes the tokenizer."""
    with tempfile.TemporaryDirectory() as data_dir:
        cap = max(max_tokens, BuildSettings.max_corpus_tokens)
        settings = BuildSettings(model=str(model), data_dir=data_dir, max_corpus_tokens=cap)
        idle_bytes, started, cpu_started = memory_bytes("VmRSS"), time.perf_counter(), time.process_time()
        manifest = publish_directly(find_sources([file]), CorpusKey(model_name="m", name="c"), settings, lambda _: None)
        wall_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu_started
        peak_bytes = memory_bytes("VmHWM") - idle_bytes

        snapshot, started = next(Path(data_dir).rglob(manifest.version)), time.perf_counter()
        Corpus.open(snapshot, manifest.tokenizer_fingerprint)
        map_s = time.perf_counter() - started
    return Result(manifest.tokens, wall_s, cpu_s, peak_bytes, manifest.snapshot_bytes, map_s, manifest.tokens_sha256)


def ingest_afresh(file: Path, model: Path, max_tokens: int = 0) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(ingest, file, model, max_tokens).result()


def print_header(header: str) -> None:
    print(header, "|---" * (header.count("|") - 1) + "|", sep="\n")


def stages(texts: Iterator[str], targets: list[int], tokenizer: Tokenizer, model: Path, scratch: Path) -> None:
    """Prints a row for each size, and also times tokenizing and building the automaton on their own."""
    documents: list[array[int]] = []
    tokens, tokenizing_s = 0, 0.0
    print_header(f"{COLUMNS} Tokenizing, CPU s | Automaton, CPU s | Automaton / tokenizing |")
    for target in targets:
        with (scratch / "rows.jsonl").open("a") as rows:
            while tokens < target:
                text, started = next(texts), time.process_time()
                (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
                tokenizing_s += time.process_time() - started
                documents.append(array("i", encoding.ids))
                tokens += len(encoding)
                print(json.dumps(text), file=rows)

        started = time.process_time()
        builder = CorpusBuilder(tokenizer_fingerprint(tokenizer), tokenizer.get_vocab_size())
        for document in documents:
            builder.extend(document)
            builder.end_document()
        builder.write(scratch / "snapshot")
        automaton_s = time.process_time() - started
        del builder

        row = ingest_afresh(scratch / "rows.jsonl", model, tokens).row()
        print(f"{row} {tokenizing_s:.1f} | {automaton_s:.2f} | {automaton_s / tokenizing_s:.2f} |", flush=True)


def sampled_chars_per_token(texts: Iterator[str], tokens: int, tokenizer: Tokenizer) -> float:
    parts, chars = [], 0
    while chars < 3 * tokens:
        parts.append(next(texts))
        chars += len(parts[-1])
    text = "".join(parts)
    sample = [text[start : start + SAMPLE_CHARS] for start in range(0, chars, max(SAMPLE_CHARS, chars // SAMPLES))]
    return sum(map(len, sample)) / sum(map(len, tokenizer.encode_batch_fast(sample, add_special_tokens=False)))


def scaling(texts: Iterator[str], targets: list[int], chars_per_token: float, model: Path, scratch: Path) -> None:
    """Compares the cost per token of sizes. Only the ingest tokenizes, so sizes are estimated from characters."""
    chars, results = 0, []
    print_header(f"{COLUMNS} CPU, s | Per token against the first row: wall / CPU / peak / snapshot |")
    for target in targets:
        with (scratch / "rows.jsonl").open("a") as rows:
            while chars < target * chars_per_token:
                chars += len(text := next(texts))
                print(json.dumps(text), file=rows)
        results.append(result := ingest_afresh(scratch / "rows.jsonl", model, target * 3 // 2))
        chars_per_token, growth = chars / result.tokens, result.tokens / results[0].tokens
        costs = ("wall_s", "cpu_s", "peak_bytes", "snapshot_bytes")
        ratios = " / ".join(f"{getattr(result, cost) / getattr(results[0], cost) / growth:.2f}" for cost in costs)
        print(f"{result.row()} {result.cpu_s:.1f} | {ratios} |", flush=True)


def one_document(texts: Iterator[str], megabytes: float, model: Path, scratch: Path) -> None:
    """Ingests one huge document. It starts with an emoji, so that Python stores four bytes for each character."""
    files = {"Plain text": scratch / "one.txt", "One JSON string": scratch / "one.jsonl"}
    with files["Plain text"].open("wb") as plain, files["One JSON string"].open("wb") as string:
        string.write(b'"')
        text = "\N{ROCKET}\n"
        while plain.tell() < megabytes * 1e6:
            plain.write(text.encode())
            string.write(json.dumps(text, ensure_ascii=False)[1:-1].encode())
            text = next(texts)
        string.write(b'"\n')
    print_header(f"| {files['Plain text'].stat().st_size / 1e6:.0f} MB as {COLUMNS} Tokens' SHA-256 |")
    for name, file in files.items():
        result = ingest_afresh(file, model)
        print(f"| {name} {result.row()} {result.tokens_sha256[:12]} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="searched for source files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--tokens", type=int, nargs="+", default=[1_000_000, 5_000_000, 10_000_000], help="exact sizes")
    mode.add_argument("--scaling", type=int, nargs="+", metavar="TOKENS", help="compare the cost per token of sizes")
    mode.add_argument("--one-document", type=float, metavar="MB", help="as plain text, and as one JSON string")
    arguments = parser.parse_args()
    files = open_model(arguments.model)
    model, tokenizer = files.path, files.tokenizer(control_tokens=False)

    texts = source_texts(arguments.folders)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.one_document:
            one_document(texts, arguments.one_document, model, Path(scratch))
        elif arguments.scaling:
            targets = sorted(arguments.scaling)
            estimate = sampled_chars_per_token(source_texts(arguments.folders), targets[0], tokenizer)
            scaling(texts, targets, estimate, model, Path(scratch))
        else:
            stages(texts, sorted(arguments.tokens), tokenizer, model, Path(scratch))


if __name__ == "__main__":
    main()
