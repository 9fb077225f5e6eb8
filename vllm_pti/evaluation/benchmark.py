"""What every benchmark provides.

Most metrics are a function of counts that add up over images. So one bootstrap serves them all.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vllm_pti.sadt.report import Report

Totals = Mapping[str, np.ndarray]  # A count's total, in each resample.


@dataclass(frozen=True)
class Question:
    image: Path
    text: str
    truth: Any
    group: str = ""
    given: str | None = None  # An answer to score, in place of the model's.


class Answer(NamedTuple):
    text: str
    cut_off: bool = False
    judgement: str | None = None
    reports: Mapping[str, Report] = {}  # From checks of this text.


class Metric(NamedTuple):
    values: np.ndarray
    better: int = 0  # 1 if higher is better, -1 if lower is, 0 if neither.


class Benchmark(ABC):
    name: ClassVar[str]
    max_tokens: ClassVar[int]
    questions: list[Question]

    @abstractmethod
    def count(self, question: Question, answer: Answer) -> Counter[str]: ...

    def count_image(self, answered: Sequence[tuple[Question, Answer]]) -> Counter[str]:
        return sum((self.count(question, answer) for question, answer in answered), Counter())

    @abstractmethod
    def metrics(self, totals: Totals) -> dict[str, Metric]: ...

    def resample(self, answers: Sequence[Answer], weights: np.ndarray) -> dict[str, Metric]:
        """Metrics that are not functions of counts. `weights` are [resamples, images]."""
        return {}

    def faults(self, question: Question, answer: Answer) -> list[tuple[int, int]]:
        """The spans of the answer that are wrong."""
        return []

    def describe_truth(self, question: Question) -> str:
        return str(question.truth)

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(question.group for question in self.questions))


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is nothing to count: a model that says nothing has no error rate."""
    return np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole > 0)


def percent(part: np.ndarray, whole: np.ndarray, better: int = 0) -> Metric:
    return Metric(100 * ratio(part, whole), better)


def count_costs(answer: Answer) -> Counter[str]:
    words = answer.text.lower().split()
    grams = [tuple(words[start : start + 4]) for start in range(len(words) - 3)]
    repeats = len(grams) - len(set(grams))
    return Counter(
        answers=1, words=len(words), grams=len(grams), repeats=repeats, cut_off=int(answer.cut_off)
    )


def cost_metrics(totals: Totals) -> dict[str, Metric]:
    """What a gain may have been paid for with."""
    return {
        "words": Metric(ratio(totals["words"], totals["answers"])),
        "repeated 4-grams": percent(totals["repeats"], np.maximum(totals["grams"], 1), -1),
        "cut off": percent(totals["cut_off"], totals["answers"], -1),
    }
