"""AdamW, in numpy."""

import numpy as np

from draftmesh.services.worker.training.network import Parameters

_BETA_1, _BETA_2, _EPSILON, _WEIGHT_DECAY = 0.9, 0.95, 1e-8, 0.1
_CHUNK = 1 << 15  # A chunk of every array stays in the L2 cache across the update's dozen operations.


class AdamW:
    """Updates `parameters` in place."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.means = {name: np.zeros_like(values) for name, values in parameters.items()}
        self.squares = {name: np.zeros_like(values) for name, values in parameters.items()}
        self.steps = 0

    def step(self, gradients: Parameters, rate: float) -> None:
        """It overwrites `gradients`."""
        self.steps += 1
        # The running sums lack the usual factors of 1 - beta, which saves two operations, so they are applied here.
        square_share = ((1 - _BETA_2) / (1 - _BETA_2**self.steps)) ** 0.5
        step_size = rate * (1 - _BETA_1) / (1 - _BETA_1**self.steps) / square_share
        for name, gradient in gradients.items():
            arrays = [
                each.reshape(-1) for each in (self.parameters[name], self.means[name], self.squares[name], gradient)
            ]
            for start in range(0, gradient.size, _CHUNK):
                values, mean, square, work = (each[start : start + _CHUNK] for each in arrays)
                mean *= _BETA_1
                mean += work
                square *= _BETA_2
                square += np.square(work, out=work)
                np.sqrt(square, out=work)
                work += _EPSILON / square_share
                np.divide(mean, work, out=work)
                work *= step_size
                values *= 1 - rate * _WEIGHT_DECAY
                values -= work
