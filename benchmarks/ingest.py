"""Time, memory and snapshot size of ingesting Python source: python -m benchmarks.ingest FOLDER --model MODEL

Each file is one document. Every size is ingested in a fresh process, the way `draftmesh ingest` does it, into a folder
store. Linux only, since memory is read from /proc.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from draftmesh.cython_ext.corpus import Corpus
from draftmesh.cython_ext.corpus_builder import CorpusBuilder
from draftmesh.services.ingest.publishing import publish_directly
from draftmesh.services.ingest.reading import find_sources
from draftmesh.services.ingest.settings import BuildSettings
from draftmesh.shared.model_files import model_folder
from draftmesh.shared.store import CorpusKey
from draftmesh.shared.tokenizer import load_tokenizer, tokenizer_fingerprint

HEADER = (
    "| Tokens | Wall, s | Peak above idle, MB | Peak, bytes/token | Snapshot, bytes/token | Map and validate, s "
    "| Tokenizing, CPU s | Automaton, CPU s | Automaton / tokenizing |"
)


def python_sources(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*.py")):
        if text := path.read_text(encoding="utf-8", errors="replace"):
            yield text


def memory_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def ingest(rows: Path, model: Path, data_dir: Path) -> str:
    """Idle is this process with its modules imported, so the peak includes the tokenizer."""
    settings = BuildSettings(model=str(model), data_dir=str(data_dir))
    idle_bytes, started = memory_bytes("VmRSS"), time.perf_counter()
    manifest = publish_directly(find_sources([rows]), CorpusKey(model_name="m", name="c"), settings, lambda _: None)
    wall_s, peak_bytes = time.perf_counter() - started, memory_bytes("VmHWM") - idle_bytes

    snapshot, started = next(data_dir.rglob(manifest.version)), time.perf_counter()
    Corpus.open(snapshot, manifest.tokenizer_fingerprint)
    map_s = time.perf_counter() - started
    return (
        f"| {manifest.tokens:,} | {wall_s:.1f} | {peak_bytes / 1e6:.0f} | {peak_bytes / manifest.tokens:.1f} "
        f"| {manifest.snapshot_bytes / manifest.tokens:.1f} | {map_s:.2f} "
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched for *.py files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1_000_000, 5_000_000, 10_000_000])
    arguments = parser.parse_args()
    model = model_folder(arguments.model)
    tokenizer = load_tokenizer(model, control_tokens=False)
    fingerprint = tokenizer_fingerprint(tokenizer)

    texts = python_sources(arguments.folder)
    documents: list[array[int]] = []
    tokens, tokenizing_s = 0, 0.0
    print(HEADER, "|---" * (HEADER.count("|") - 1) + "|", sep="\n")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        for target in sorted(arguments.tokens):
            with (scratch / "rows.jsonl").open("a") as rows:
                while tokens < target:
                    if (text := next(texts, None)) is None:
                        parser.error(f"{arguments.folder} holds only {tokens:,} tokens of Python")
                    started = time.process_time()
                    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
                    tokenizing_s += time.process_time() - started
                    documents.append(array("i", encoding.ids))
                    tokens += len(encoding)
                    print(json.dumps(text), file=rows)

            started = time.process_time()
            builder = CorpusBuilder(fingerprint, tokenizer.get_vocab_size())
            for document in documents:
                builder.extend(document)
                builder.end_document()
            builder.write(scratch / "snapshot")
            automaton_s = time.process_time() - started
            del builder

            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                row = fresh.submit(ingest, scratch / "rows.jsonl", model, scratch / "data").result()
            print(f"{row}| {tokenizing_s:.1f} | {automaton_s:.2f} | {automaton_s / tokenizing_s:.2f} |", flush=True)


if __name__ == "__main__":
    main()
