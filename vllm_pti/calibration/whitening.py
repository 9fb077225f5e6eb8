"""The optimiser: gradient descent with momentum, whitened within each head."""

from dataclasses import dataclass

import torch
from torch import Tensor

POWER = 0.75  # Between Adagrad's 1/2 and the natural gradient's 1.
MOMENTUM = 0.9
MEMORY = 250  # Gradients that the covariance is averaged over.
REFRESH = 10  # Steps between two decompositions of it.
TINY = 1e-20


@dataclass
class Whitening:
    """On SmolVLM, three quarters of a key's gradient lie along one oblique axis.

    An optimiser that scales each coordinate apart cannot step along the others without
    overshooting on that one.
    """

    velocity: Tensor  # [..., head_dim]
    covariance: Tensor  # [..., head_dim, head_dim]
    whitener: Tensor
    steps: int = 0

    @classmethod
    def like(cls, directions: Tensor) -> Whitening:
        squares = directions.new_zeros(2, *directions.shape, directions.shape[-1])
        return cls(torch.zeros_like(directions), squares[0], squares[1])

    def step(self, gradients: Tensor) -> Tensor:
        """The way uphill, from a batch of gradients [batch, ..., head_dim]."""
        for seen, gradient in enumerate(map(unit, gradients), self.steps * len(gradients) + 1):
            outer = gradient[..., None] * gradient[..., None, :]
            self.covariance.lerp_(outer, 1 / min(seen, MEMORY))
        self.velocity.lerp_(unit(gradients.sum(0)), 1 - MOMENTUM)

        if self.steps % REFRESH == 0:
            variances, axes = torch.linalg.eigh(self.covariance)
            overall = variances.mean().clamp_min(TINY)
            # While there are few gradients, most axes only seem to be flat.
            damping = (0.1 + 20 / seen) * variances.mean(-1, keepdim=True) + 0.01 * overall
            gains = ((variances + damping) / overall) ** -POWER / overall.sqrt()
            self.whitener = axes * gains[..., None, :] @ axes.mT
        self.steps += 1
        return (self.whitener @ self.velocity[..., None])[..., 0]


def unit(gradient: Tensor) -> Tensor:
    return gradient / gradient.norm().clamp_min(TINY)
