"""Each kernel against plain torch in float64: on small shapes under the interpreter, and on real ones on a GPU.

Whatever a kernel must not read or write holds NaN.
"""

import random

import numpy as np
import pytest
import torch

from draftmesh.services.worker.runners.batch import PAGE_SIZE, Batch, pages_for, slot_of
from draftmesh.services.worker.runners.cuda import attention, kv_cache, linear, packed, rowwise
from draftmesh.services.worker.runners.cuda.layout import SPLITS, TILE_KEYS, Layout
from draftmesh.services.worker.runners.cuda.packed import Planes
from tests.harness.weights import random_weight


def poisoned(*shape, device, dtype=torch.float32):
    return torch.full(shape, torch.nan, device=device, dtype=dtype)


def counted(count, device):
    return torch.tensor([count], dtype=torch.int32, device=device)


def on_device(batch, device, group=1):
    layout = Layout(max_rows=len(batch.tokens) + 64, max_sequences=8, max_model_len=40_000, group=group)
    flat = np.full(layout.size, -(2**30), np.int32)
    return layout.view(torch.from_numpy(flat[: layout.fill(batch, flat)]).to(device))


def assert_close(actual, expected, dtype=None):
    """Asserts that each row is within a few roundings to `dtype` of the expected one."""
    tolerance = max(2 * torch.finfo(dtype or actual.dtype).eps, 1e-4)
    error = (actual.double() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert error.max() < tolerance


@pytest.mark.parametrize(("kind", "small", "real"), [
    ("plain", (101, 256), (128256, 4096)),
    ("biased", (70, 72), (6144, 4096)),
    ("parts", (40, 300), (4096, 14336)),
    ("gated", (200, 72), (28672, 4096)),
])  # fmt: skip
def test_linear_is_right_and_the_same_for_any_rows(device, dtype, kind, small, real):
    outputs, inputs = real if device.type == "cuda" else small
    weight = torch.randn(outputs, inputs, device=device).mul(inputs**-0.5).to(dtype)
    bias = torch.randn(outputs, device=device) if kind in ("biased", "parts") else None
    x = torch.randn(600, inputs, device=device).to(dtype)
    expected = x.double() @ weight.double().T + (0 if bias is None else bias)
    if kind == "gated":
        expected = torch.nn.functional.silu(expected[:, 0::2]) * expected[:, 1::2]

    def run(first, count, padded):
        parts = linear.parts_for(outputs) if kind == "parts" else 1
        out = poisoned(parts, padded, expected.shape[1], device=device, dtype=dtype if kind == "gated" else torch.float)
        rows = torch.cat([x[first : first + count], poisoned(padded - count, inputs, device=device, dtype=dtype)])
        linear.linear(rows, Planes(None, inputs, weight), bias, counted(count, device), out, gated=kind == "gated")
        assert out[:, count:].isnan().all()
        return out[:, :count]

    whole = run(0, 600, 1024)
    assert_close(whole.sum(0), expected)
    for first, count, padded in [(7, 1, 1), (3, 11, 16), (9, 20, 32), (5, 33, 48), (1, 130, 192), (0, 0, 8)]:
        assert torch.equal(run(first, count, padded), whole[:, first : first + count])


@pytest.mark.parametrize("format", packed.FORMATS)
def test_a_packed_matrix_is_its_expanded_values_and_the_same_for_any_rows(device, dtype, format):
    shape = (4096, 14336) if device.type == "cuda" else (70, 512 if format.endswith("K") else 160)
    weight = random_weight(format, shape, np.random.default_rng(0))
    planes, values = (
        packed.pack(format, torch.tensor(weight.blocks, device=device), shape[1]),
        torch.tensor(weight.values(), device=device),
    )
    assert (
        sum(plane.nbytes for plane in planes.pointers if plane is not None)
        < 1.03 * weight.blocks.nbytes * planes.row_length / shape[1]
    )
    x = torch.randn(600, shape[1], device=device).to(dtype)

    def run(matrix, rows):
        out = poisoned(2, rows, shape[0], device=device)
        linear.linear(x[:rows], matrix, None, counted(rows, device), out)
        return out

    expected = run(planes, 600)
    assert_close(expected.sum(0), x.double() @ values.to(dtype).double().T)
    for rows in 1, 20, 130:
        assert torch.equal(run(planes, rows), expected[:, :rows])
    indices, out = (
        torch.tensor([69, 0, -(2**30)], dtype=torch.int32, device=device),
        poisoned(3, shape[1], device=device),
    )
    packed.gather(planes, indices, counted(2, device), out)
    assert torch.equal(out[:2], values[[69, 0]])
    assert out[2].isnan().all()


@pytest.mark.parametrize("parts", [0, 3])
def test_norm_adds_to_the_residual(device, dtype, parts):
    width = 4096 if device.type == "cuda" else 72
    residual, scale = torch.randn(5, width, device=device), torch.randn(width, device=device)
    addends, out = torch.randn(parts, 9, width, device=device)[:, :5], poisoned(5, width, device=device, dtype=dtype)
    before, total = residual.clone(), (residual.double() + addends.sum(0))[:3]
    rowwise.add_and_norm(residual, addends if parts else None, scale, 0.1, counted(3, device), out)
    assert_close(residual[:3], total)
    assert_close(out[:3], total * (total.square().mean(1, keepdim=True) + 0.1).rsqrt() * scale)
    assert torch.equal(residual[3:], before[3:])
    assert out[3:].isnan().all()


def test_gather_takes_the_counted_rows(device, dtype):
    table, out = torch.randn(50, 72, device=device).to(dtype), poisoned(4, 72, device=device)
    indices = torch.tensor([49, 0, 49, -(2**30)], dtype=torch.int32, device=device)
    rowwise.gather(table, indices, counted(3, device), out)
    assert torch.equal(out[:3], table[indices[:3]].float())
    assert out[3].isnan().all()


@pytest.mark.parametrize("normed", [False, True])
def test_rotation_stores_keys_and_values(device, dtype, normed):
    heads, kv_heads, dim = (32, 8, 128) if device.type == "cuda" else (6, 3, 48)
    batch = Batch(2)
    batch.add([2, 0], 14, [0, 0], [0, 0], [-1, -1], outputs=1)
    qkv, angles = torch.randn(6, heads + 2 * kv_heads, dim, device=device), torch.randn(17, dim // 2, device=device)
    norms = [torch.randn(dim, device=device) if normed else None for _ in range(2)]
    queries = poisoned(6, heads, dim, device=device, dtype=dtype)
    keys, values = poisoned(2, 3 * PAGE_SIZE, kv_heads, dim, device=device, dtype=dtype)
    rotations = torch.cat([angles.cos(), angles.sin()], 1)
    kv_cache.rotate_and_store(qkv, rotations, *norms, 0.1, on_device(batch, device), queries, keys, values)

    def rotated(x, norm):
        if normed:
            x = x * (x.square().mean(2, keepdim=True) + 0.1).rsqrt() * norm
        turned = torch.complex(*x.chunk(2, 2)) * torch.exp(1j * angles[list(batch.positions), None].double())
        return torch.cat([turned.real, turned.imag], 2)

    query, key, value = qkv[:4].double().split([heads, kv_heads, kv_heads], 1)
    assert_close(queries[:4], rotated(query, norms[0]))
    assert_close(keys[list(batch.slots)], rotated(key, norms[1]))
    assert_close(values[list(batch.slots)], value)
    assert [int(x.isfinite().any(2).any(1).sum()) for x in (queries, keys, values)] == [4, 4, 4]


def test_moves_that_overwrite_earlier_sources(device, dtype):
    moves = [(slot + 1, slot) for slot in range(40)]
    batch = Batch(1, [slot for move in moves for slot in move])
    batch.add([0], 0, [0], outputs=1)
    cache = torch.randn(3, 48, 3, 96, device=device).to(dtype)
    expected = cache.clone()
    for source, target in moves:
        expected[:, target] = expected[:, source]
    kv_cache.move(cache, on_device(batch, device))
    assert torch.equal(cache, expected)


class Sequence:
    """A random tree after a random text, on scattered pages. A node's index follows the text's."""

    def __init__(self, free_pages, length, parents, heads, keys, values):
        self.length, self.parents, size = length, parents, length + len(parents)
        self.pages = [free_pages.pop() for _ in range(pages_for(size))]
        self.slots = [slot_of(self.pages, index) for index in range(size)]
        self.queries = torch.randn(size, heads, keys.shape[2], device=keys.device).to(keys.dtype)
        for held in (keys, values):
            held[self.slots] = torch.randn(size, *keys.shape[1:], device=keys.device).to(keys.dtype)

    def path(self, index):
        if index < self.length:
            return list(range(index + 1))
        return [*self.path(self.length + self.parents[index - self.length]), index]


def attend(parts, keys, values, **options):
    """Each part is a sequence's pages, its number of cached tokens, its nodes' parents and its new rows' queries."""
    batch = Batch(max(len(pages) for pages, *_ in parts))
    for pages, cached, parents, queries in parts:
        batch.add(pages, cached, [0] * (len(queries) - len(parents)), [0] * len(parents), parents, outputs=0)
    queries = torch.cat([*(part[3] for part in parts), torch.full_like(parts[0][3][:1], torch.nan)])
    out, partials = torch.full_like(queries, torch.nan), attention.new_partials(*queries.shape, keys.device)
    for partial in partials:
        partial.fill_(torch.nan)
    layout = on_device(batch, keys.device, queries.shape[1] // keys.shape[1])
    attention.attend(queries, keys, values, layout, partials, out, **options)
    assert out[-1].isnan().all()
    return out[:-1]


def plain_attention(query, keys, values, scale=None, window=None, softcap=None, sinks=None):
    keys, values = (x[-(window or 0) :].double().repeat_interleave(len(query) // x.shape[1], 1) for x in (keys, values))
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * (scale or query.shape[1] ** -0.5)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


@pytest.mark.parametrize("kind", ["plain", "window", "capped"])
def test_attention_is_right_and_the_same_in_a_tree_a_batch_and_alone(device, dtype, kind):
    real, rng = device.type == "cuda", random.Random(0)
    small_shapes = {"plain": (3, 1, 16), "window": (4, 2, 16), "capped": (8, 1, 48)}
    real_shapes = {"plain": (32, 8, 128), "window": (28, 4, 64), "capped": (16, 8, 256)}
    heads, kv_heads, dim = (real_shapes if real else small_shapes)[kind]
    options = {
        "plain": {},
        "window": {"window": 1000 if real else 3},
        "capped": {"scale": 0.3, "window": 40, "softcap": 2.0, "sinks": torch.randn(heads, device=device)},
    }[kind]
    keys, values = poisoned(2, 2000 * PAGE_SIZE, kv_heads, dim, device=device, dtype=dtype)
    free = rng.sample(range(2000), 2000)
    # (text, its new rows, parents): trees that cross into a new tile, start one, and come round to the first split.
    plans = [(TILE_KEYS - 2, 20 if kind == "plain" else 3, [-1, -1, 1, 0, 2, 4]), (TILE_KEYS, 1, [-1, 0]), (1, 1, [])]
    if real or kind == "plain":
        plans += [(SPLITS * TILE_KEYS - 1, 1, [-1, -1, 1])]
    if real:
        plans += [(9000, 700, []), (1020, 1, [rng.randrange(-1, node) for node in range(64)])]
        plans += [(100, 1, list(range(-1, 599)))]
    sequences = [(Sequence(free, n, parents, heads, keys, values), n - new) for n, new, parents in plans]
    parts = [(s.pages, cached, s.parents, s.queries[cached:]) for s, cached in sequences]
    outs = attend(parts, keys, values, **options).split([len(part[3]) for part in parts])

    for (sequence, cached), out in zip(sequences, outs, strict=True):
        paths = [sequence.path(index) for index in range(cached, len(sequence.slots))]
        slots = [[sequence.slots[index] for index in path] for path in paths]
        queries = sequence.queries[cached:]
        expected = [plain_attention(q, keys[s], values[s], **options) for q, s in zip(queries, slots, strict=True)]
        assert_close(out, torch.stack(expected))

        # The last row's path as committed text: its end decoded alone, and then its new rows prefilled.
        path, committed = paths[-1], [poisoned(*keys.shape, device=device, dtype=dtype) for _ in range(2)]
        committed[0][: len(path)], committed[1][: len(path)] = keys[slots[-1]], values[slots[-1]]
        for start in {len(path) - 1, cached}:
            part = range(pages_for(len(path))), start, [], sequence.queries[path[start:]]
            assert torch.equal(attend([part], *committed, **options), out[[i - cached for i in path[start:]]])


def test_slots_beyond_32_bit_offsets(device, dtype):
    """On a CPU the cache is never touched outside its last page, and so takes no memory."""
    kv_heads, dim, page = 2, 16, 2**31 // (2 * 16 * PAGE_SIZE) + 1
    cache = torch.empty(1, (page + 1) * PAGE_SIZE, kv_heads, dim, device=device, dtype=dtype)
    batch = Batch(1, [page * PAGE_SIZE + 1, page * PAGE_SIZE + 5])
    batch.add([page], 0, [0], [0], [-1], outputs=0)
    layout, queries = on_device(batch, device), poisoned(2, kv_heads, dim, device=device, dtype=dtype)
    qkv = torch.randn(2, 1, kv_heads, dim, device=device).repeat(1, 3, 1, 1)
    no_turn = torch.eye(2, device=device)[0].repeat_interleave(dim // 2).repeat(2, 1)
    kv_cache.rotate_and_store(qkv, no_turn, None, None, 0.0, layout, queries, cache[0], cache[0])
    kv_cache.move(cache, layout)
    stored = cache[0, page * PAGE_SIZE :]
    assert torch.equal(stored[[0, 1, 5]], queries[[0, 1, 1]])
    out = attend([([page], 0, [-1], queries)], cache[0], cache[0])
    assert_close(out, torch.stack([plain_attention(queries[i], stored[: i + 1], stored[: i + 1]) for i in range(2)]))
