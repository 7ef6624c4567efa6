"""Sampling a token from every row of logits on the device, by the rules and the noise of `cython_ext.sampling`."""

import math

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from draftmesh.services.worker.runners.batch import Floats
from draftmesh.shared.wire import GREEDY_BELOW, Sampling

RANKS = 8
"""How many of a row's likeliest tokens are reported: as many as the `recycled` source keeps."""
RULE_WIDTH = 7
RESULT_WIDTH = 1 + 2 * RANKS
_MAX_BLOCK = 4096


def rule_of(settings: Sampling, vocab_size: int) -> tuple[float, ...]:
    """Returns a row's sampling rule, without the two halves of the noise key that end it."""
    return (
        0.0 if settings.temperature < GREEDY_BELOW else 1 / settings.temperature,
        settings.top_n_sigma,
        settings.top_k if 0 < settings.top_k < vocab_size else 0,
        settings.top_p,
        settings.temperature * math.log(settings.min_p) if settings.min_p else -math.inf,
    )


def sample_token(logits: Tensor, rules: Tensor, results: Tensor) -> None:
    """Takes float64 `rules` [row, RULE_WIDTH], and fills int32 `results` [row, RESULT_WIDTH]."""
    rows, size = logits.shape
    block = min(_MAX_BLOCK, triton.next_power_of_2(size))
    _sample_kernel[(rows,)](
        logits,
        logits.stride(0),
        rules,
        results,
        SIZE=size,
        BLOCK=block,
        DEPTH=triton.next_power_of_2(triton.cdiv(size, block)),
        RANKS=RANKS,
        RULE_WIDTH=RULE_WIDTH,
        num_warps=16,
        enable_fp_fusion=False,
    )


def unpack(results: NDArray[np.int32]) -> tuple[list[int], NDArray[np.int32], Floats]:
    """Splits results into the fields of `DeviceSamples`.

    A rank past the finite logits holds -inf, and has the vocabulary's size as its id.
    """
    return results[:, 0].tolist(), results[:, 1 : 1 + RANKS], results[:, 1 + RANKS :].view(np.float32)


@triton.jit
def _load(row, tokens, SIZE: tl.constexpr):
    return tl.load(row + tokens, mask=tokens < SIZE, other=-float("inf")).to(tl.float32)


@triton.jit
def _within(logits, tokens, edge, edge_token):
    """Masks the likeliest tokens: those with a logit above `edge`, or equal to it and with an id below `edge_token`."""
    return (logits > edge) | ((logits == edge) & (tokens < edge_token))


@triton.jit
def _head_from(cutoff, SIZE: tl.constexpr):
    """Returns the `edge` and `edge_token` that keep the finite logits from a float64 `cutoff` up."""
    edge = tl.maximum(cutoff, -3.4028234663852886e38).to(tl.float32)
    return edge, tl.where(edge.to(tl.float64) >= cutoff, SIZE, 0)


@triton.jit
def _best(values, tokens, SIZE: tl.constexpr):
    """Returns the greatest value, and the lowest token that has it."""
    best = tl.max(values, 0)
    return best, tl.min(tl.where(values == best, tokens, SIZE), 0)


@triton.jit
def _rank(row, result, SIZE: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr, RANKS: tl.constexpr):
    """Stores the top tokens after one pass: each lane holds its best, and only a lane that wins is read again."""
    lanes = tl.arange(0, BLOCK)
    bests = tl.full([BLOCK], -float("inf"), tl.float32)
    holders = tl.full([BLOCK], SIZE, tl.int32)
    for start in range(0, SIZE, BLOCK):
        logits = _load(row, start + lanes, SIZE)
        logits = tl.where(logits == logits, logits, float("inf"))  # A NaN spoils its row as an infinity does.
        holders = tl.where(logits > bests, start + lanes, holders)
        bests = tl.maximum(bests, logits)
    largest, likeliest = _best(bests, holders, SIZE)
    logit, token = largest, likeliest
    for rank in range(RANKS):
        tl.store(result + 1 + rank, token)
        tl.store(result + 1 + RANKS + rank, logit.to(tl.int32, bitcast=True))
        mates = token % BLOCK + tl.arange(0, DEPTH) * BLOCK
        rest = _load(row, mates, SIZE)
        left = (rest > -float("inf")) & ~_within(rest, mates, logit, token + 1)
        successor, holder = _best(tl.where(left, rest, -float("inf")), tl.where(left, mates, SIZE), SIZE)
        bests = tl.where(lanes == token % BLOCK, successor, bests)
        holders = tl.where(lanes == token % BLOCK, holder, holders)
        logit, token = _best(bests, holders, SIZE)
    return largest, likeliest


@triton.jit
def _finite_deviation(row, largest, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    counts = tl.zeros([BLOCK], tl.int32)
    sums = tl.zeros([BLOCK], tl.float64)
    squares = tl.zeros([BLOCK], tl.float64)
    for start in range(0, SIZE, BLOCK):
        logits = _load(row, start + tl.arange(0, BLOCK), SIZE)
        finite = logits > -float("inf")
        values = tl.where(finite, logits, largest).to(tl.float64) - largest.to(tl.float64)
        counts += finite.to(tl.int32)
        sums += values
        squares += values * values
    count = tl.sum(counts, 0).to(tl.float64)
    mean = tl.sum(sums, 0) / count
    return tl.sqrt(tl.maximum(tl.sum(squares, 0) / count - mean * mean, 0.0))


@triton.jit
def _float_at(place):
    """Returns the float32 that has this rank among all float32 values, counted from 0.0."""
    magnitude = tl.abs(place).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(place < 0, -magnitude, magnitude)


@triton.jit
def _top_k_cutoff(row, k, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Bisects the floats for one that keeps the k largest and their ties, in at most 32 passes."""
    high = tl.full([], 0x7F800000, tl.int64)  # This is the rank of infinity.
    low = -high
    while high - low > 1:
        middle = (low + high) >> 1
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, SIZE, BLOCK):
            counts += (_load(row, start + tl.arange(0, BLOCK), SIZE) >= _float_at(middle)).to(tl.int32)
        count = tl.sum(counts, 0)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count <= k, middle, high)
    return _float_at(low)


@triton.jit
def _mass(row, edge, edge_token, largest, inverse, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    sums = tl.zeros([BLOCK], tl.float64)
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = _load(row, tokens, SIZE)
        weights = tl.exp(tl.maximum((logits - largest) * inverse.to(tl.float32), -80.0))
        sums += tl.where(_within(logits, tokens, edge, edge_token), weights, 0.0).to(tl.float64)
    return tl.sum(sums, 0)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _random_bits(tokens, key_low, key_high):
    return _mix(_mix(tokens.to(tl.uint32) ^ key_low) + key_high)


@triton.jit
def _noise(bits):
    return -tl.log(-tl.log(1.0 - (bits.to(tl.float64) + 0.5) * 2.0**-32))  # The subtraction is exact.


@triton.jit
def _race(
    row, edge, edge_token, largest, likeliest, inverse, key_low, key_high, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Returns the argmax of scaled logit plus noise among the tokens within the edge.

    A float32 bound lets most blocks skip the float64 noise.
    """
    best, winner = _noise(_random_bits(likeliest, key_low, key_high)), likeliest
    for start in range(0, SIZE, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        logits = _load(row, tokens, SIZE)
        bits = _random_bits(tokens, key_low, key_high)
        bound = (logits - largest) * inverse.to(tl.float32) + 0.01 - tl.log((bits.to(tl.float32) + 0.5) * 2.0**-32)
        hopeful = _within(logits, tokens, edge, edge_token) & (bound > best.to(tl.float32)) & (tokens != likeliest)
        if tl.max(hopeful.to(tl.int32), 0) > 0:
            scores = (logits.to(tl.float64) - largest.to(tl.float64)) * inverse + _noise(bits)
            score, token = _best(tl.where(hopeful, scores, -float("inf")), tokens, SIZE)
            winner = tl.where(score > best, token, winner)
            best = tl.maximum(best, score)
    return winner


@triton.jit
def _sample(row, rule, largest, likeliest, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    inverse, top_n_sigma, top_k, top_p = tl.load(rule), tl.load(rule + 1), tl.load(rule + 2), tl.load(rule + 3)
    key_low, key_high = tl.load(rule + 5).to(tl.uint32), tl.load(rule + 6).to(tl.uint32)
    cutoff = tl.full([], -float("inf"), tl.float64)
    if top_n_sigma > 0:
        cutoff = largest.to(tl.float64) - top_n_sigma * _finite_deviation(row, largest, SIZE, BLOCK)
    if top_k > 0:
        cutoff = tl.maximum(cutoff, _top_k_cutoff(row, top_k.to(tl.int32), SIZE, BLOCK).to(tl.float64))
    edge, edge_token = _head_from(tl.maximum(cutoff, largest.to(tl.float64) + tl.load(rule + 4)), SIZE)
    winner = _race(row, edge, edge_token, largest, likeliest, inverse, key_low, key_high, SIZE, BLOCK)
    if (top_p < 1) & (winner != likeliest):
        # As on the CPU, a winner is kept if the likelier tokens have less mass than top_p. Otherwise the kernel samples
        # again among those tokens.
        edge, edge_token = _head_from(cutoff, SIZE)
        enough = top_p * _mass(row, edge, edge_token, largest, inverse, SIZE, BLOCK)
        doubted = winner != likeliest
        while doubted:
            logit = tl.load(row + winner).to(tl.float32)
            doubted = _mass(row, logit, winner, largest, inverse, SIZE, BLOCK) >= enough
            if doubted:
                winner = _race(row, logit, winner, largest, likeliest, inverse, key_low, key_high, SIZE, BLOCK)
                doubted = winner != likeliest
    return winner


@triton.jit
def _sample_kernel(
    logits,
    stride,
    rules,
    results,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    RANKS: tl.constexpr,
    RULE_WIDTH: tl.constexpr,
):
    """Samples one row in each program, so that no row can affect another's sums."""
    index = tl.program_id(0).to(tl.int64)
    row, rule, result = logits + index * stride, rules + index * RULE_WIDTH, results + index * (1 + 2 * RANKS)
    largest, token = _rank(row, result, SIZE, BLOCK, DEPTH, RANKS)
    finite = tl.abs(largest) < float("inf")
    if finite & (tl.load(rule) > 0):
        token = _sample(row, rule, largest, token, SIZE, BLOCK)
    tl.store(result, tl.where(finite, token, -1))
