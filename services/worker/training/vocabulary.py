"""The tokens that a head knows, with the model's own matrices for them, and the loss over them."""

import numpy as np
from numpy.typing import NDArray

from draftmesh.services.worker.models.families import read_config
from draftmesh.services.worker.models.loader import Loader
from draftmesh.services.worker.runners.batch import Floats
from draftmesh.services.worker.training.dataset import Dataset
from draftmesh.services.worker.weights import open_weights
from draftmesh.shared.model_files.base import ModelFiles

MOST_TOKENS = 16384
"""Most of a head's pass goes into reading its output matrix. This many tokens cover about 95% of English answers."""
_COMMON = _RANDOM = 1024
_LEAST_WANTED = 0.01
_FITTED_ROWS = 512


class Vocabulary:
    """A token's *column* is its place in `ids`, which lists the commonest first."""

    def __init__(self, files: ModelFiles, data: Dataset) -> None:
        config = read_config(files.config)
        weights = np.exp(data.top_logprobs).ravel()
        seen = np.bincount(data.top_ids.ravel(), weights, config.vocab_size)
        # A tokenizer learns the commonest pieces first, so a low id stands in for text that the examples lack.
        expected = seen + 1 / (1 + np.arange(config.vocab_size) / 2000)
        self.ids = np.argsort(-expected, kind="stable")[:MOST_TOKENS]
        self.columns = np.full(config.vocab_size, len(self.ids))
        """Each token's column. All unknown tokens have the one past the last."""
        self.columns[self.ids] = np.arange(len(self.ids))

        load = Loader.for_reading(config, open_weights(files))
        names = [name for name in ("model.embed_tokens.weight", "lm_head.weight") if name in load]
        tables = [load.read(name, config.vocab_size, config.hidden_size).take(self.ids).values() for name in names]
        embedding, output = (each - each.mean(0, np.float32) for each in (tables[0], tables[-1]))
        embedding /= np.sqrt(np.einsum("ij,ij->i", embedding, embedding) / config.hidden_size + 1e-12)[:, None]
        self.embedding: Floats = np.vstack([embedding, np.zeros_like(embedding[0])])
        output *= self._logit_scale(output, data)
        self.bias: Floats = output @ data.mean[-1]
        output *= data.deviation[-1]
        self.output: Floats = output
        """With `bias`, it gives the logits of a standardized last hidden state."""

    def cross_entropy(
        self,
        states: Floats,
        learned_bias: Floats,
        top_ids: NDArray[np.int32],
        top_logprobs: Floats,
        rng: np.random.Generator,
    ) -> tuple[float, Floats, Floats]:
        """Returns the mean loss against the model's likeliest tokens, and its gradients by `states` and `learned_bias`.

        The softmax is sampled, which makes it five times cheaper: it has the common tokens, those that any row wants,
        and some random others that are weighted to stand for all the rest.
        """
        wanted = np.exp(top_logprobs - np.logaddexp.reduce(top_logprobs, axis=1, keepdims=True))
        columns = self.columns[top_ids]
        is_exact = np.arange(len(self.ids) + 1) < _COMMON
        is_exact[columns[wanted > _LEAST_WANTED]] = True
        is_exact[-1] = False
        exact, rest = np.flatnonzero(is_exact), np.flatnonzero(~is_exact[:-1])
        sampled = np.concatenate([exact, rng.choice(rest, min(_RANDOM, len(rest)), replace=False)])
        output = self.output[sampled]
        logits = states @ output.T + (self.bias + learned_bias)[sampled]
        if len(rest):
            logits[:, len(exact) :] += np.float32(np.log(len(rest) / (len(sampled) - len(exact))))
        logits -= logits.max(1, keepdims=True)

        wanted *= is_exact[columns]
        places = np.arange(len(states))[:, None], np.maximum(np.cumsum(is_exact)[columns] - 1, 0)
        wanted_logits = logits[places]
        gradient = np.exp(np.maximum(logits, -60, out=logits), out=logits)  # Subnormal numbers would be slow.
        totals = gradient.sum(1, keepdims=True)
        loss = float((wanted * (np.log(totals) - wanted_logits)).sum()) / len(states)
        gradient *= wanted.sum(1, keepdims=True) / (totals * len(states))
        np.subtract.at(gradient, places, wanted / len(states))
        bias_gradient = np.zeros_like(learned_bias)
        bias_gradient[sampled] = gradient.sum(0)
        return loss, gradient @ output, bias_gradient

    def _logit_scale(self, output: Floats, data: Dataset) -> float:
        """Fits the factor that examples lose by being normalized, and any that the model applies to its logits."""
        rows = data.sample[:: max(1, len(data.sample) // _FITTED_ROWS)]
        columns = self.columns[data.top_ids[rows]]
        products = (output[np.minimum(columns, len(output) - 1)] @ data.states(rows, -1)[:, :, None])[:, :, 0]
        logprobs = data.top_logprobs[rows]
        usable = (columns < len(output)) & (columns[:, :1] < len(output)) & (logprobs > -100)
        ours, theirs = ((each - each[:, :1])[usable] for each in (products, logprobs))
        return float(ours @ theirs / (ours @ ours)) if ours.any() else 1.0
