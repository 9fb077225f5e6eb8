"""Fits the detector, and measures it on photographs that each fit did not see."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from vllm_pti.calibration.examples import Example
from vllm_pti.detector import Detector, Layers
from vllm_pti.evaluation.ranking import auroc, calibration_error

MIN_EXAMPLES = 30  # Of true objects, and of false ones.
FOLDS = 5
# Each group of features is scaled to unit variance in all. A weaker penalty gains a little on the
# classes in the fit, and loses more on other words.
PENALTY = 0.7
NEWTON_STEPS = 10


def regress(examples: Sequence[Example]) -> Detector | None:
    false = np.array([example.false for example in examples], bool)
    _, photos = np.unique([example.origin for example in examples], return_inverse=True)
    if min(false.sum(), (~false).sum()) < MIN_EXAMPLES or photos.max() < FOLDS:
        return None
    chances = np.zeros(len(examples))
    for held in (photos % FOLDS == fold for fold in range(FOLDS)):
        detector = fit(list(compress(examples, ~held)))
        chances[held] = [detector.chance(example.signals) for example in compress(examples, held)]

    detector, kinds = fit(examples), np.array([example.kind for example in examples])
    for kind in dict.fromkeys(example.kind for example in examples):
        if len(set(false[some := kinds == kind])) == 2:
            scored = chances[some], false[some], np.ones((1, some.sum()))
            detector.measured[kind] = {
                "objects": int(some.sum()),
                "false": int(false[some].sum()),
                "AUROC": round(auroc(*scored).item(), 3),
                "calibration error": round(calibration_error(*scored).item(), 3),
            }
    return detector


def fit(examples: Sequence[Example]) -> Detector:
    signals, false = [e.signals for e in examples], np.array([e.false for e in examples])
    depth = len(signals[0].image_attention)
    layers = Layers(
        attention_layers=telling([s.image_attention for s in signals], false, depth // 4),
        lens_layers=telling([s.lens_best for s in signals], false, depth // 8),
    )
    groups = [np.array(group) for group in zip(*map(layers.features, signals), strict=True)]
    scale = np.concatenate([(g.std(0) + 1e-3) * np.sqrt(g.shape[1]) for g in groups])
    features = np.hstack(groups)
    centre = features.mean(0)
    bias, *weights = logistic((features - centre) / scale, false)
    raw = weights / scale
    return Detector(**dict(layers), weights=raw.tolist(), bias=bias - centre @ raw)


def telling(values: list[dict[int, float]], false: np.ndarray, count: int) -> list[int]:
    """The layers in which true objects most surely have the higher value."""

    def confusion(layer: int) -> float:
        return auroc(np.array([v[layer] for v in values]), false, np.ones((1, len(false)))).item()

    return sorted(sorted(values[0], key=confusion)[: max(1, count)])


def logistic(features: np.ndarray, false: np.ndarray) -> np.ndarray:
    """The bias, and then the weights."""
    rows = np.pad(features, ((0, 0), (1, 0)), constant_values=1)
    penalty = np.array([1e-3] + [PENALTY] * features.shape[1])
    weights = np.zeros(len(penalty))
    for _ in range(NEWTON_STEPS):
        chances = np.exp(-np.logaddexp(0, -rows @ weights))
        curvature = (rows.T * chances * (1 - chances)) @ rows + np.diag(penalty)
        weights -= np.linalg.solve(curvature, rows.T @ (chances - false) + penalty * weights)
    return weights
