"""Training a head on examples, without torch."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from draftmesh.errors import DraftmeshError
from draftmesh.services.worker.models.decoder import head_layers
from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.runners.cpu.head import stored_matrix
from draftmesh.services.worker.training.dataset import Dataset
from draftmesh.services.worker.training.examples import Example
from draftmesh.services.worker.training.network import (
    GATE_SCALE,
    Dropout,
    Pass,
    Sizes,
    count_blocks,
    initial_parameters,
)
from draftmesh.services.worker.training.optimizer import AdamW
from draftmesh.services.worker.training.vocabulary import Vocabulary
from draftmesh.shared.head_arrays import BLOCK
from draftmesh.shared.model_files.base import ModelFiles
from draftmesh.shared.store.files import replace_file

LEAST_ROWS = 1000
_EPOCHS = 3
_MOST_WIDTH, _MOST_INNER, _BLOCKS = 512, 1536, 1
_SMALL_BATCH, _LARGE_BATCH, _LARGE_FROM_ROWS = 256, 512, 100_000
_CHILD_SHARE = 0.3
_RATE, _WARM_UP = 1e-3, 0.03
_TOKEN_BIAS_SCALE = 10  # The bias of a token has to move by whole units, so it learns this much faster.
_REGRESSION_WEIGHT = 15
"""The weight of the squared error of the next hidden state, which teaches far more from a row than its tokens do."""
_DROPOUT = 0.2
_CHECKPOINT_FORMAT = "1"
_CHECKPOINT_EVERY_S = 30
_STALL_S = 10  # A step that takes longer was stopped by a signal, and that time is not counted.


@dataclass(frozen=True)
class Progress:
    done: float
    """From 0 to 1."""
    loss: float
    seconds_left: float


def train_head(
    files: ModelFiles,
    examples: Sequence[Example],
    *,
    checkpoint: Path,
    seconds: float | None = None,
    report: Callable[[Progress], None] = lambda _: None,
) -> dict[str, NDArray[Any]]:
    """Returns the arrays of a head's file. It resumes from `checkpoint`, if that was made from the same examples.

    If the passes over the examples would take more than `seconds`, the learning rate falls sooner, and there are fewer.
    """
    if (rows := sum(len(example.tokens) for example in examples)) < LEAST_ROWS:
        raise DraftmeshError(f"A head needs {LEAST_ROWS:,} tokens to train on, and there are {rows:,}.")
    started_s = time.monotonic()
    training = _Training(files, Dataset(examples))
    training.resume(checkpoint)
    seconds_left = math.inf if seconds is None else seconds - (time.monotonic() - started_s)
    # A step advances by at least its share of the planned steps, and by as much as its time requires.
    share_per_s = (1 - training.done) / max(seconds_left, 1)
    unsaved_s, loss = 0.0, math.nan
    while training.done < 1:
        started_s = time.monotonic()
        new_loss = training.step()
        step_s = min(time.monotonic() - started_s, _STALL_S)
        advance = max(1 / training.planned_steps, step_s * share_per_s)
        training.done = min(1.0, training.done + advance + 1e-9)
        loss = new_loss if math.isnan(loss) else 0.95 * loss + 0.05 * new_loss
        if (unsaved_s := unsaved_s + step_s) > _CHECKPOINT_EVERY_S:
            training.save(checkpoint)
            unsaved_s = 0
        report(Progress(training.done, loss, (1 - training.done) / advance * step_s))
    return training.arrays()


def training_seconds(files: ModelFiles, rows: int) -> float:
    """Estimates how long all passes over `rows` would take, from the speed of one matrix product."""
    sizes = _sizes(files)
    inputs, matrix = np.ones((_SMALL_BATCH, 1024), np.float32), np.ones((1024, 1024), np.float32)
    product_s = math.inf
    for _ in range(5):
        started_s = time.perf_counter()
        inputs @ matrix.T
        product_s = min(product_s, time.perf_counter() - started_s)
    entry = 2 * sizes.width * sizes.hidden * (sizes.layers + 0.5)
    each_depth = 3 * sizes.width * (3 * sizes.inner * sizes.blocks + sizes.hidden) + 2 * 3000 * sizes.hidden
    # What a step does besides matrix products adds about half as much again.
    return 1.5 * _EPOCHS * rows * (entry + (1 + _CHILD_SHARE) * each_depth) * product_s / (inputs.size * len(matrix))


def _sizes(files: ModelFiles) -> Sizes:
    config = read_config(files.config)
    width = min(_MOST_WIDTH, -(-config.hidden_size // BLOCK) * BLOCK)
    return Sizes(config.hidden_size, len(head_layers(config)), width, min(_MOST_INNER, 3 * width), _BLOCKS)


class _Training:
    """Every random choice follows from the number of the step, so a resumed run goes on exactly as it would have."""

    def __init__(self, files: ModelFiles, data: Dataset) -> None:
        if not len(data.targets):
            raise DraftmeshError("A head cannot be trained on answers of one token each.")
        sizes, rng = _sizes(files), np.random.default_rng(0)
        self._data, self._vocabulary = data, Vocabulary(files, data)
        self._batch = min(len(data.targets), _LARGE_BATCH if len(data.targets) > _LARGE_FROM_ROWS else _SMALL_BATCH)
        self._epoch_steps = len(data.targets) // self._batch
        self._order = data.targets
        self._ordered_epoch = -1
        token_bias = np.zeros(len(self._vocabulary.ids), np.float32)
        self._optimizer = AdamW(initial_parameters(sizes, rng) | {"token_bias": token_bias})
        self._dropout = Dropout(_DROPOUT, self._batch * max(sizes.layers * sizes.hidden, sizes.inner), rng)
        self._identity = f"{_CHECKPOINT_FORMAT} {data.digest} {tuple(sizes)}"
        self.planned_steps = _EPOCHS * self._epoch_steps
        self.done = 0.0

    def step(self) -> float:
        """Returns the cross-entropy of the step's batch."""
        data, vocabulary, parameters = self._data, self._vocabulary, self._optimizer.parameters
        rng = np.random.default_rng([1, self._optimizer.steps])
        roots = self._next_rows()
        children = data.children[roots[: int(_CHILD_SHARE * len(roots))]]
        rows = np.concatenate([roots, children[children >= 0]])
        distinct, tokens = np.unique(vocabulary.columns[data.tokens[rows]], return_inverse=True)
        hidden = data.standardized(data.parents[roots])
        forward = Pass(parameters, hidden, vocabulary.embedding[distinct], tokens, partial(self._dropout.mask, rng))
        loss, gradient, bias_gradient = vocabulary.cross_entropy(
            forward.output,
            _TOKEN_BIAS_SCALE * parameters["token_bias"],
            data.top_ids[rows],
            data.top_logprobs[rows],
            rng,
        )
        gradient += (forward.output - data.standardized(rows, -1)) * (_REGRESSION_WEIGHT / forward.output.size)
        warm_up = (self.done + 1 / self.planned_steps) / _WARM_UP
        rate = _RATE * min(1, warm_up, (1 - self.done) / (1 - _WARM_UP) + 0.01)
        self._optimizer.step(forward.gradients(gradient) | {"token_bias": bias_gradient}, rate)
        return loss

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Folds the training's constants into the matrices, as `check_arrays` wants them."""
        parameters, vocabulary, size = self._optimizer.parameters, self._vocabulary, self._data.mean.shape[1]
        blocks = range(count_blocks(parameters))
        gate, up = np.split(np.array([parameters[f"gate_up.{block}"] for block in blocks]), 2, axis=1)
        # The model's output matrix is applied to each term of the estimated hidden state, rather than to their sum.
        to_model, bias = parameters["to_model"], parameters["to_model_bias"]
        token_bias = vocabulary.output @ bias[:size] + vocabulary.bias + _TOKEN_BIAS_SCALE * parameters["token_bias"]
        matrices = {
            "embedding": vocabulary.embedding @ parameters["from_token"].T,
            "from_model": parameters["from_model"],
            "from_parent": parameters["from_parent"],
            "gate": gate,
            "up": up,
            "down": np.array([parameters[f"down.{block}"] for block in blocks]),
            "output": np.vstack([vocabulary.output @ to_model[:size], GATE_SCALE * to_model[size:]]),
            "lens": vocabulary.output,
        }
        vectors: dict[str, NDArray[Any]] = {
            "mean": self._data.mean,
            "scale": 1 / self._data.deviation,
            "output_bias": np.concatenate([token_bias - token_bias.mean(), GATE_SCALE * bias[size:]]),
        }
        return (
            {"token_ids": vocabulary.ids.astype(np.int32)}
            | {name: values.astype(np.float16) for name, values in vectors.items()}
            | {name: stored_matrix(values) for name, values in matrices.items()}
        )

    def save(self, path: Path) -> None:
        """A checkpoint only saves time, so training goes on if it cannot be written."""
        metadata = {"identity": self._identity, "steps": str(self._optimizer.steps), "done": repr(self.done)}
        with suppress(OSError):
            path.parent.stat()  # Deleting a head removes the folder, and it must not be made again.
            replace_file(path, save(self._saved_arrays(), metadata), durable=True)

    def resume(self, path: Path) -> None:
        own = self._saved_arrays()
        try:
            with safe_open(path, "np") as file:
                if (metadata := file.metadata() or {}).get("identity") != self._identity:
                    return
                saved = {name: file.get_tensor(name).reshape(values.shape) for name, values in own.items()}
                steps, done = int(metadata["steps"]), float(metadata["done"])
        except (OSError, SafetensorError, KeyError, ValueError):
            return
        if all(np.isfinite(values).all() for values in saved.values()):
            self._optimizer.steps, self.done = steps, done
            for name, values in own.items():
                values[...] = saved[name]

    def _saved_arrays(self) -> dict[str, NDArray[Any]]:
        optimizer = self._optimizer
        parts = {"values": optimizer.parameters, "means": optimizer.means, "squares": optimizer.squares}
        return {f"{part}.{name}": values for part, arrays in parts.items() for name, values in arrays.items()}

    def _next_rows(self) -> NDArray[np.intp]:
        """Returns the rows of the next batch. Those that have a child come first, as `Pass` wants them."""
        epoch, step = divmod(self._optimizer.steps, self._epoch_steps)
        if epoch != self._ordered_epoch:
            self._order, self._ordered_epoch = np.random.default_rng([2, epoch]).permutation(self._data.targets), epoch
        rows = self._order[step * self._batch : (step + 1) * self._batch]
        return rows[np.argsort(self._data.children[rows] < 0, kind="stable")]
