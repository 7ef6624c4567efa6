"""The head's network, with its gradients, in numpy.

A head guesses the token after next. At the root it reads the model's hidden states from which a token was sampled, and
that token. At a deeper node it reads its own state at the parent in their place. It has no attention, since the text
sources already draft whatever repeats, and so a guess costs the same at any length:

    x     = from_model · hidden states (or from_parent · state)  +  from_token · the token's embedding
    x    += down · (silu(gate · norm(x)) * (up · norm(x)))          for each block
    state = norm(x)
    y, g  = to_model · state + to_model_bias
    next  = y + the sum over layers of g[layer] * hidden states[layer]

`next` estimates the model's next hidden state, from which the model's own output matrix gives logits. The sum passes
the root's hidden states around the narrow state, at every depth. They already point to the rare words that are about
to come, which a head could not learn from so little text.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.runners.cpu.head import NORM_EPSILON

Parameters = dict[str, Floats]
GATE_SCALE = 0.2
"""It slows the learning of `g`, each of which moves all of `next` at once."""


class Sizes(NamedTuple):
    hidden: int
    """The model's hidden size."""
    layers: int
    """How many of the model's layers the head reads."""
    width: int
    inner: int
    blocks: int


def initial_parameters(sizes: Sizes, rng: np.random.Generator) -> Parameters:
    """Matrices are [output, input]. A block's gate and up matrices are stacked, so that one product gives both."""
    width = sizes.width
    shapes = {
        "from_model": (width, sizes.layers * sizes.hidden),
        "from_parent": (width, width),
        "from_token": (width, sizes.hidden),
    }
    for block in range(sizes.blocks):
        shapes |= {f"gate_up.{block}": (2 * sizes.inner, width), f"down.{block}": (width, sizes.inner)}
    parameters = {
        name: rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(3 * shape[1]))
        for name, shape in shapes.items()
    }
    # The head starts by guessing the mean hidden state, which gives the tokens their overall frequencies.
    outputs = sizes.hidden + sizes.layers
    return parameters | {
        "to_model": np.zeros((outputs, width), np.float32),
        "to_model_bias": np.zeros(outputs, np.float32),
    }


@dataclass
class _Block:
    """What the backward pass needs of one block."""

    normed: Floats
    inverse_rms: Floats
    gate: Floats
    up: Floats
    sigmoid: Floats
    gated: Floats
    kept: Floats | float


@dataclass
class _Level:
    """The forward pass at one depth of the tree."""

    inputs: Floats
    blocks: list[_Block]
    state: Floats
    inverse_rms: Floats


class Dropout:
    """Cuts masks from one long random one, because new random numbers would take as long as the rest of a step."""

    _OFFSETS = 1 << 16

    def __init__(self, rate: float, most_values: int, rng: np.random.Generator) -> None:
        self._values: NDArray[Any] = (rng.random(most_values + self._OFFSETS, np.float32) >= rate) / np.float32(
            1 - rate
        )

    def mask(self, rng: np.random.Generator, like: Floats) -> Floats:
        start = rng.integers(self._OFFSETS)
        mask: Floats = self._values[start : start + like.size].reshape(like.shape)
        return mask


class Pass:
    """Runs a batch of roots, and one child of each of the first roots, so that the head learns to read its own state.

    `hidden` is [root, layer, hidden size]. `embeddings` has a row for each distinct token, and `tokens` indexes it, for
    the roots and then for the children. `output` has the estimated next hidden states in that order.
    """

    def __init__(
        self,
        parameters: Parameters,
        hidden: Floats,
        embeddings: Floats,
        tokens: NDArray[np.intp],
        dropout: Callable[[Floats], Floats | float] = lambda _: 1.0,
    ) -> None:
        self._parameters, self._embeddings, self._tokens, self._dropout = parameters, embeddings, tokens, dropout
        self._products: defaultdict[str, list[tuple[Floats, Floats]]] = defaultdict(list)
        roots, children, size = len(hidden), len(tokens) - len(hidden), hidden.shape[2]
        from_token, inputs = self._linear("from_token", embeddings)[tokens], hidden.reshape(roots, -1)
        self._roots = self._forward("from_model", inputs * dropout(inputs), from_token[:roots])
        self._children = self._forward("from_parent", self._roots.state[:children], from_token[roots:])
        self._states = np.vstack([self._roots.state, self._children.state])
        self._hidden = np.concatenate([hidden, hidden[:children]])
        both = self._linear("to_model", self._states) + parameters["to_model_bias"]
        self.output: Floats = both[:, :size] + (GATE_SCALE * both[:, None, size:] @ self._hidden)[:, 0]

    def gradients(self, output_gradient: Floats) -> Parameters:
        """Takes the loss's gradient by `output`, and returns those by the parameters."""
        roots, children = len(self._roots.state), len(self._children.state)
        both = np.hstack([output_gradient, GATE_SCALE * (self._hidden @ output_gradient[:, :, None])[:, :, 0]])
        states = self._linear_backward("to_model", self._states, both)
        at_children = self._backward(self._children, states[roots:])
        states[:children] += self._linear_backward("from_parent", self._children.inputs, at_children)
        at_roots = self._backward(self._roots, states[:roots])
        by_token = (np.arange(len(self._embeddings))[:, None] == self._tokens) @ np.vstack([at_roots, at_children])
        self._products["from_model"].append((self._roots.inputs, at_roots))
        self._products["from_token"].append((self._embeddings, by_token))
        gradients = {"to_model_bias": both.sum(0)}
        for name, products in self._products.items():  # One product over both depths' rows is faster than two.
            inputs, outputs = (np.vstack(parts) if parts[1:] else parts[0] for parts in zip(*products, strict=True))
            gradients[name] = outputs.T @ inputs
        return gradients

    def _linear(self, name: str, inputs: Floats) -> Floats:
        return inputs @ self._parameters[name].T

    def _linear_backward(self, name: str, inputs: Floats, output_gradient: Floats) -> Floats:
        """Returns the gradient by `inputs`, and notes what the matrix's own needs."""
        self._products[name].append((inputs, output_gradient))
        return output_gradient @ self._parameters[name]

    def _forward(self, entry: str, inputs: Floats, from_token: Floats) -> _Level:
        residual, blocks = self._linear(entry, inputs) + from_token, []
        for block in range(count_blocks(self._parameters)):
            normed, inverse_rms = _norm(residual)
            gate, up = np.split(self._linear(f"gate_up.{block}", normed), 2, axis=1)
            sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gate)  # Unlike exp, tanh cannot overflow.
            kept = self._dropout(gate)
            gated = gate * sigmoid * up * kept
            residual += self._linear(f"down.{block}", gated)
            blocks.append(_Block(normed, inverse_rms, gate, up, sigmoid, gated, kept))
        return _Level(inputs, blocks, *_norm(residual))

    def _backward(self, level: _Level, state_gradient: Floats) -> Floats:
        """Returns the gradient by the sum that entered the first block."""
        gradient = _norm_backward(level.state, level.inverse_rms, state_gradient)
        for number, block in reversed(list(enumerate(level.blocks))):
            gated = self._linear_backward(f"down.{number}", block.gated, gradient) * block.kept * block.sigmoid
            both = np.hstack([gated * block.up * (1 + block.gate * (1 - block.sigmoid)), gated * block.gate])
            normed = self._linear_backward(f"gate_up.{number}", block.normed, both)
            gradient = gradient + _norm_backward(block.normed, block.inverse_rms, normed)
        return gradient


def count_blocks(parameters: Parameters) -> int:
    return sum(name.startswith("down.") for name in parameters)


def _norm(x: Floats) -> tuple[Floats, Floats]:
    inverse_rms = 1 / np.sqrt(np.einsum("ij,ij->i", x, x) / x.shape[1] + NORM_EPSILON)[:, None]
    return x * inverse_rms, inverse_rms


def _norm_backward(normed: Floats, inverse_rms: Floats, gradient: Floats) -> Floats:
    along: Floats = np.einsum("ij,ij->i", normed, gradient)[:, None] / normed.shape[1]
    return (gradient - normed * along) * inverse_rms
