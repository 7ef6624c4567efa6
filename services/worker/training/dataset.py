"""All rows of the training examples, as one forest."""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.training.examples import Example

_SAMPLED_ROWS = 8192
_LEAST_DEVIATION = 0.02  # A dimension that hardly varies must not be scaled up until its rounding looks like a signal.


class Dataset:
    """The small arrays are copied. The hidden states stay in their files, and are read a batch at a time."""

    def __init__(self, examples: Sequence[Example]) -> None:
        sizes = [len(example.tokens) for example in examples]
        starts = np.cumsum([0, *sizes[:-1]])
        self._states = [example.states for example in examples]
        self._example = np.repeat(np.arange(len(examples)), sizes)
        self._row = np.arange(sum(sizes)) - starts[self._example]
        self.tokens = np.concatenate([example.tokens for example in examples])
        self.top_ids = np.concatenate([example.top_ids for example in examples])
        self.top_logprobs = np.concatenate([example.top_logprobs for example in examples])
        parents = np.concatenate([example.parents for example in examples])
        self.parents = np.where(parents < 0, -1, parents + starts[self._example])
        self.targets = np.flatnonzero(self.parents >= 0)
        """The rows that the head can be asked to predict, from their parent's states and their own token."""
        self.children = np.full(len(parents), -1)
        """A child of each row, or -1. It is the accepted one, if there is one, since accepted rows come first."""
        with_child, first = np.unique(self.parents[self.targets], return_index=True)
        self.children[with_child] = self.targets[first]
        self.sample = np.unique(np.linspace(0, len(parents) - 1, _SAMPLED_ROWS).astype(np.intp))
        """Evenly spaced rows, for statistics."""
        states = self.states(self.sample)
        self.mean: Floats = states.mean(0)  # [layer, hidden size]
        self.deviation: Floats = np.maximum(states.std(0), _LEAST_DEVIATION)

    @property
    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for array in self.tokens, self.parents, self.top_ids, self.mean:
            digest.update(array.data)
        return digest.hexdigest()

    def states(self, rows: NDArray[np.intp], layers: int | slice = slice(None)) -> Floats:
        places = zip(self._example[rows].tolist(), self._row[rows].tolist(), strict=True)
        return np.array([self._states[example][row, layers] for example, row in places], np.float32)

    def standardized(self, rows: NDArray[np.intp], layers: int | slice = slice(None)) -> Floats:
        """Returns the rows' states with each dimension at mean 0 and deviation 1."""
        states = self.states(rows, layers)
        states -= self.mean[layers]
        states /= self.deviation[layers]
        return states
