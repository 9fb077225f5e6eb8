"""How well scores tell false objects from true ones. Weights are [resamples, objects]."""

from typing import Literal

import numpy as np

from vllm_pti.evaluation.benchmark import ratio

BINS = 10
SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


def auroc(scores: np.ndarray, false: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The chance that a false object outscores a true one. A tie counts half."""
    order = np.argsort(scores[~false])
    ranked, true = scores[~false][order], weights[:, ~false][:, order]
    below = np.pad(true.cumsum(1), ((0, 0), (1, 0)))
    beaten = sum(below[:, np.searchsorted(ranked, scores[false], side)] for side in SIDES) / 2
    return ratio((weights[:, false] * beaten).sum(1), weights[:, false].sum(1) * true.sum(1))


def calibration_error(chances: np.ndarray, false: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The expected gap between a chance and the true rate, over bins of equal width."""
    bins = np.eye(BINS)[np.minimum(chances * BINS, BINS - 1).astype(int)]
    return ratio(np.abs((weights * (chances - false)) @ bins).sum(1), weights.sum(1))
