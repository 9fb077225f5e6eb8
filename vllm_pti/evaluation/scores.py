"""Metrics with bootstrap intervals, paired by image."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from vllm_pti.evaluation.benchmark import Answer, Benchmark, Metric, cost_metrics, count_costs

RESAMPLES = 2000


class Estimate(BaseModel):
    """Its fields are None where there was nothing to count."""

    value: float | None
    low: float | None
    high: float | None

    @classmethod
    def of(cls, values: np.ndarray) -> Estimate:
        """From the sample's own value, followed by the resamples'."""
        with warnings.catch_warnings(action="ignore"):
            figures = [values[0], *np.nanpercentile(values[1:], [2.5, 97.5])]
        value, low, high = (None if np.isnan(x) else round(float(x), 4) for x in figures)
        return cls(value=value, low=low, high=high)


class Score(Estimate):
    change: Estimate | None  # From the first setting.
    verdict: str | None  # "better" or "worse", if the change's interval leaves out zero.


def count_images(benchmark: Benchmark, answers: Sequence[Answer]) -> list[Counter[str]]:
    by_image = defaultdict(list)
    for question, answer in zip(benchmark.questions, answers, strict=True):
        by_image[question.image].append((question, answer))
    return [
        sum((count_costs(answer) for _, answer in answered), benchmark.count_image(answered))
        for answered in by_image.values()
    ]


def resampling(images: int) -> np.ndarray:
    """How often each image counts: once in the first row, and then in each bootstrap resample."""
    draws = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.vstack([np.ones(images), draws])


def score(benchmark: Benchmark, answers: dict[str, list[Answer]]) -> dict[str, dict[str, Score]]:
    """By setting, then by metric. Every setting sees the same resamples of the images."""
    weights = resampling(len({question.image for question in benchmark.questions}))

    def resample(setting: str) -> dict[str, Metric]:
        counts = count_images(benchmark, answers[setting])
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(weights)))
        for name in set().union(*counts):
            totals[name] = weights @ np.array([count[name] for count in counts], float)
        others = benchmark.resample(answers[setting], weights)
        return benchmark.metrics(totals) | others | cost_metrics(totals)

    metrics = {setting: resample(setting) for setting in answers}
    first = next(iter(metrics.values()))
    return {
        setting: {name: compare(row[name], None if row is first else first[name]) for name in row}
        for setting, row in metrics.items()
    }


def compare(metric: Metric, baseline: Metric | None) -> Score:
    change = Estimate.of(metric.values - baseline.values) if baseline else None
    verdict = None
    if change and change.low and change.high and change.low * change.high > 0 and metric.better:
        verdict = "better" if metric.better * change.low > 0 else "worse"
    return Score(**dict(Estimate.of(metric.values)), change=change, verdict=verdict)
