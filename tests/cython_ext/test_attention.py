"""The attention kernels alone, against softmax attention in float64."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from draftmesh.cython_ext.cpu.program import COLUMNS, PAGE_SIZE, Program, Rows, head_page_bytes, instruction_sets
from draftmesh.services.worker.runners.batch import Batch, pages_for, slot_of

LENGTH = 700
PAGES = pages_for(LENGTH)
CACHE_TYPES = np.float32, np.int16
TOLERANCE = {np.float32: 5e-6, np.int16: 1.5e-3}


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    dim: int
    window: int = LENGTH
    sinks: bool = False
    cache_type: type = np.int16

    def random(self, tokens, seed=0):
        """Queries, keys and values, [token, head, dim]. The values' sizes differ from token to token."""
        random = np.random.default_rng(seed)
        qkv = random.standard_normal((tokens, self.heads + 2 * self.kv_heads, self.dim), np.float32)
        qkv[:, : self.heads] *= 2 / self.dim**0.5
        qkv[:, -self.kv_heads :] *= np.exp(random.standard_normal((tokens, 1, 1)))
        return qkv

    def sink_scores(self):
        return np.linspace(-1, 6, self.heads, dtype=np.float32) if self.sinks else None

    def reference(self, qkv):
        queries, keys, values = np.split(qkv.astype(np.float64).swapaxes(0, 1), [self.heads, -self.kv_heads])
        keys, values = (np.repeat(each, self.heads // self.kv_heads, axis=0) for each in (keys, values))
        distance = np.subtract.outer(*[np.arange(len(qkv))] * 2)
        scores = np.where((distance >= 0) & (distance < self.window), queries @ keys.swapaxes(1, 2), -np.inf)
        most = scores.max(axis=2, keepdims=True)
        weights = np.exp(scores - most)
        sinks = np.exp(self.sink_scores()[:, None, None] - most) if self.sinks else 0
        return (weights @ values / (weights.sum(axis=2, keepdims=True) + sinks)).swapaxes(0, 1)


SHAPES = [Shape(2, 2, 64), Shape(3, 1, 48, window=150, sinks=True), Shape(5, 1, 16, window=7), Shape(2, 1, 512)]
each_cache = pytest.mark.parametrize("cache_type", CACHE_TYPES)
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: f"dim {shape.dim}")


class Layer:
    """One attention layer without rotation, and a cache with scattered pages for two sequences."""

    def __init__(self, shape, instruction_set=None, threads=1):
        self.shape, size = shape, np.dtype(shape.cache_type).itemsize
        self.pages = np.random.default_rng(1).permutation(2 * PAGES).reshape(2, PAGES).tolist()
        widths = (shape.heads + 2 * shape.kv_heads) * shape.dim, shape.heads * shape.dim
        self.qkv, self.out = (np.zeros((LENGTH, -(-width // COLUMNS), COLUMNS), np.float32) for width in widths)
        self.program = Program(instruction_set or instruction_sets()[0], threads, same_sums=True)
        self.program.attention(
            Rows(self.qkv, widths[0], False),
            Rows(self.out, widths[1], False),
            plan=0,
            cache=np.zeros((2 * PAGES, shape.kv_heads, head_page_bytes(shape.dim, size) // size), shape.cache_type),
            rotations=np.tile(np.repeat(np.float32([1, 0]), shape.dim // 2), (LENGTH, 1)),
            query_scales=np.ones(LENGTH, np.float32),
            heads=shape.heads,
            window=shape.window,
            sinks=shape.sink_scores(),
            reads_only=False,
            epsilon=1e-6,
            **dict.fromkeys(("query_norm", "key_norm", "value_norm")),
        )

    def run(self, qkv, cached=0, parents=(), moves=(), beside=None):
        """Runs rows of the first sequence, of which the last are drafted nodes, after a prompt of the second."""
        batch = Batch(PAGES, [slot_of(self.pages[0], index) for index in moves])
        if beside is not None:
            batch.add(self.pages[1], 0, [0] * len(beside), outputs=0)
        batch.add(self.pages[0], cached, [0] * (len(qkv) - len(parents)), [0] * len(parents), parents, outputs=0)
        rows = qkv if beside is None else np.concatenate([beside, qkv])
        self.qkv.reshape(LENGTH, -1)[: len(rows), : rows[0].size] = rows.reshape(len(rows), -1)
        self.program.run(batch, 0, len(self.program), [batch])
        out = self.out.reshape(LENGTH, -1)[len(rows) - len(qkv) : len(rows), : self.shape.heads * self.shape.dim]
        return out.reshape(len(qkv), self.shape.heads, -1).copy()


def worst_error(out, expected):
    return (np.linalg.norm(out - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))).max()


@each_cache
@each_shape
def test_every_instruction_set_computes_attention_and_those_with_fma_agree(shape, cache_type):
    shape = replace(shape, cache_type=cache_type)
    qkv = shape.random(300)
    expected = shape.reference(qkv)
    outs = {name: Layer(shape, name).run(qkv) for name in instruction_sets()}
    for out in outs.values():
        assert worst_error(out, expected) < TOLERANCE[cache_type]
    assert len({out.tobytes() for name, out in outs.items() if name != "portable"}) <= 1


@each_cache
@each_shape
@pytest.mark.parametrize("threads", [1, 5])
def test_a_token_has_the_same_bits_in_any_chunk_or_tree(shape, cache_type, threads):
    """The prompt's own tokens are one path of each tree, among other nodes. That path is then moved into place."""
    shape, random = replace(shape, cache_type=cache_type), np.random.default_rng(threads)
    qkv, others = shape.random(430), shape.random(255, seed=1)
    expected = Layer(shape).run(qkv)
    layer, cached, moves = Layer(shape, threads=threads), 0, []
    while cached < len(qkv):
        trunk = min(random.choice([1, 1, 2, 5, 30]), len(qkv) - cached)
        nodes = 255 if 100 < cached < 140 else random.choice([0, 3, 11, 40])
        depth = min(random.integers(20), nodes, len(qkv) - cached - trunk)
        path = np.sort(random.choice(nodes, depth, replace=False))
        parents = np.array([random.integers(-1, node) for node in range(nodes)], int)
        parents[path] = [-1, *path][:depth]
        rows, own = np.concatenate([qkv[cached : cached + trunk], others[:nodes]]), [*range(trunk), *(trunk + path)]
        rows[own] = qkv[cached : cached + len(own)]
        out = layer.run(rows, cached, parents.tolist(), moves, beside=others[:20] if random.random() < 0.3 else None)
        assert np.array_equal(out[own], expected[cached : cached + len(own)])
        moves = [cached + index for place, row in enumerate(own) if row != place for index in (row, place)]
        cached += len(own)


def test_the_largest_sums_do_not_overflow():
    """Every key is parallel to the query, every weight is the largest, and so is every element of every value."""
    shape, qkv = Shape(1, 1, 64), np.ones((300, 3, 64), np.float32)
    qkv[:, 2, ::2] = -1
    assert worst_error(Layer(shape).run(qkv), shape.reference(qkv)) < 2e-4


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_keys_and_values_beyond_the_range_of_float16_keep_their_precision(size):
    shape = SHAPES[0]
    qkv = shape.random(150)
    qkv[:, : shape.heads] /= size
    qkv[:, shape.heads :] *= size
    assert worst_error(Layer(shape).run(qkv), shape.reference(qkv)) < TOLERANCE[np.int16]


@each_cache
@pytest.mark.parametrize(("part", "bad"), [(1, np.nan), (2, np.nan), (2, np.inf)], ids=["key", "value", "infinity"])
def test_a_nan_reaches_exactly_the_tokens_that_attend_to_it(cache_type, part, bad):
    shape = Shape(1, 1, 32, window=PAGE_SIZE + 4, cache_type=cache_type)
    qkv = shape.random(200)
    expected = Layer(shape).run(qkv)
    qkv[120, part, 3] = bad
    for name in instruction_sets():
        out = Layer(shape, name).run(qkv)
        reached = np.isnan(out).all(axis=(1, 2))
        assert np.flatnonzero(reached).tolist() == list(range(120, 120 + shape.window))
        assert worst_error(out[~reached], expected[~reached]) < TOLERANCE[cache_type]
