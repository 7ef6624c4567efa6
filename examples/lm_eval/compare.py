"""Compares the log-likelihoods in two folders that `lm_eval --log_samples` wrote. Fails if any two differ by 1e-3."""

import json
import sys
from pathlib import Path


def scores(folder: str) -> list[tuple[float, str]]:
    """For each choice of the newest run, its log-likelihood and whether greedy decoding would write it."""
    rows = map(json.loads, max(Path(folder).rglob("samples_*.jsonl")).read_bytes().splitlines())
    ordered = sorted(rows, key=lambda row: row["doc_id"])
    return [(float(score), greedy) for row in ordered for score, greedy in row["filtered_resps"]]


pairs = list(zip(scores(sys.argv[1]), scores(sys.argv[2]), strict=True))
largest = max(abs(a[0] - b[0]) for a, b in pairs)
unlike = sum(a[1] != b[1] for a, b in pairs)
print(f"{len(pairs)} log-likelihoods differ by at most {largest:.1e}; {unlike} greedy flags differ.")
sys.exit(largest >= 1e-3 or unlike > 0)
