"""Blocks per CPU-second from a ZeroMQ socket into a running `draftmesh kv-index`, at page size 16.

The CPU time is the whole process's, libzmq's thread and the kernel included. The baseline only receives the same
messages and unpacks them with msgpack. Each message stores a run of new blocks and removes an old one, as a full cache
does; only the stored blocks are counted. Figures are medians of five runs.

    python -m benchmarks.kv_socket

On a shared Zen 4 core that is 883,000 flat or 595,000 bigram blocks at 16 blocks a message. At one block a message,
where ZeroMQ's cost dominates, it is 98,000.
"""

import itertools
import random
import socket
import statistics
import subprocess
import sys
import time
import urllib.request

import msgpack
import zmq
from prometheus_client.parser import text_string_to_metric_families

PAGE = 16
RUNS = 5
HELD_BLOCKS = 32_768
PROMPT_BLOCKS = 256
TOPIC = b"kv@pod:8000@m"
BATCHES = "draftmesh_kv_batches_total"
CASES = [(False, 1, 40_000), (False, 16, 16_000), (False, 64, 6000), (True, 16, 16_000), (True, 64, 6000)]
"""Each case says whether tokens are bigrams, how many blocks a message has, and how many messages are sent."""


def payloads(blocks_per_message: int, messages: int, *, bigram: bool) -> list[bytes]:
    rng = random.Random(0)
    hashes = [rng.getrandbits(63) for _ in range(blocks_per_message * messages)]
    text = rng.choices(range(128_000), k=100_000)
    # A cache evicts a prompt from its end.
    evicted = [h for start in range(0, len(hashes), PROMPT_BLOCKS) for h in hashes[start : start + PROMPT_BLOCKS][::-1]]
    result = []
    for start in range(0, len(hashes), blocks_per_message):
        offset = rng.randrange(len(text) - blocks_per_message * PAGE - 1)
        tokens = text[offset : offset + blocks_per_message * PAGE + 1]
        events: list[dict[str, object]] = [
            {
                "type": "BlockStored",
                "block_hashes": hashes[start : start + blocks_per_message],
                "parent_block_hash": hashes[start - 1] if start % PROMPT_BLOCKS else None,
                "token_ids": list(itertools.pairwise(tokens)) if bigram else tokens[:-1],
                "block_size": PAGE,
                "medium": "GPU",
            }
        ]
        if (old := start - HELD_BLOCKS) >= 0:
            events.append({"type": "BlockRemoved", "block_hashes": evicted[old : old + blocks_per_message]})
        result.append(msgpack.packb([time.time(), events, 0]))
    return result


def scrape(port: int) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def send(publisher: zmq.Socket[bytes], messages: list[bytes]) -> None:
    for number, payload in enumerate(messages):
        publisher.send_multipart([TOPIC, number.to_bytes(8), payload])


def indexed_cpu_s(publisher: zmq.Socket[bytes], port: int, messages: list[bytes], blocks: int) -> float:
    before = scrape(port)
    send(publisher, messages)  # The numbers start at 0 again, so the index sees a restarted publisher.
    while (after := scrape(port))[BATCHES] < before[BATCHES] + len(messages):
        time.sleep(0.2)
    admitted = after["kvcache_index_admissions_total"] - before["kvcache_index_admissions_total"]
    if admitted < 0.99 * blocks:  # A few prompts may begin alike.
        sys.exit(f"Only {admitted:.0f} of {blocks} blocks reached the index.")
    return after["process_cpu_seconds_total"] - before["process_cpu_seconds_total"]


def baseline_cpu_s(context: zmq.Context[zmq.Socket[bytes]], messages: list[bytes]) -> float:
    """Returns the CPU time of receiving and unpacking messages that are all queued already."""
    with context.socket(zmq.PAIR) as sender, context.socket(zmq.PAIR) as receiver:
        receiver.bind(endpoint := f"inproc://{time.monotonic_ns()}")
        sender.connect(endpoint)
        send(sender, messages)
        started = time.thread_time()
        for _ in messages:
            msgpack.unpackb(receiver.recv_multipart()[2])
        return time.thread_time() - started


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with zmq.Context() as context:
        context.sndhwm = context.linger = 0
        with context.socket(zmq.XPUB) as publisher:
            endpoint = f"tcp://127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
            command = [sys.executable, "-m", "draftmesh", "kv-index", "--port", str(port), "--connect", endpoint]
            with subprocess.Popen(command) as service:
                try:
                    if not publisher.poll(60_000):
                        sys.exit("kv-index did not subscribe.")
                    print("shape   blocks/message  blocks/CPU-s  µs/message  baseline blocks/CPU-s  ratio")
                    for bigram, size, count in CASES:
                        messages, blocks = payloads(size, count, bigram=bigram), size * count
                        ours = statistics.median(indexed_cpu_s(publisher, port, messages, blocks) for _ in range(RUNS))
                        plain = statistics.median(baseline_cpu_s(context, messages) for _ in range(RUNS))
                        print(
                            f"{'bigram' if bigram else 'flat':6}  {size:14}  {blocks / ours:12,.0f}  "
                            f"{ours / count * 1e6:10.1f}  {blocks / plain:21,.0f}  {plain / ours:5.2f}"
                        )
                finally:
                    service.terminate()


if __name__ == "__main__":
    main()
