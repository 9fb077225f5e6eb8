"""What the benchmarks of yes-or-no questions share."""

import re
from collections import Counter
from typing import ClassVar

import numpy as np

from vllm_pti.evaluation.benchmark import Answer, Benchmark, Metric, Question, Totals, percent


def verdict(text: str) -> bool | None:
    """The first yes or no in the first sentence. None if it has neither."""
    sentence = re.split(r"[.!\n]", text.strip().lower(), maxsplit=1)[0]
    match = re.search(r"\b(yes|no|not)\b|n['\u2019]t\b", sentence)
    return match[0] == "yes" if match else None


class YesNo(Benchmark):
    """A question's truth is a bool."""

    max_tokens = 32
    positive: ClassVar[bool] = True  # The answer that precision and recall are about.
    unclear: ClassVar[bool | None] = None  # What an answer with no verdict means. None is wrong.

    def said(self, answer: Answer) -> bool | None:
        return self.unclear if (said := verdict(answer.text)) is None else said

    def count(self, question: Question, answer: Answer) -> Counter[str]:
        said = self.said(answer)
        facts = {
            "asked": True,
            "right": said == question.truth,
            "claimed": said == self.positive,
            "positive": question.truth == self.positive,
            "hit": said == question.truth == self.positive,
            "yes": said is True,
            "unclear": verdict(answer.text) is None,
        }
        groups = {"", question.group}
        return Counter(f"{group}/{fact}" for group in groups for fact in facts if facts[fact])

    def group_metrics(self, totals: Totals, group: str) -> dict[str, Metric]:
        """Over all the questions, if `group` is empty."""

        def total(fact: str) -> np.ndarray:
            return totals[f"{group}/{fact}"]

        return {
            "accuracy": percent(total("right"), total("asked"), 1),
            "precision": percent(total("hit"), total("claimed"), 1),
            "recall": percent(total("hit"), total("positive"), 1),
            "F1": percent(2 * total("hit"), total("claimed") + total("positive"), 1),
            "says yes": percent(total("yes"), total("asked")),
            "no verdict": percent(total("unclear"), total("asked"), -1),
        }

    def metrics(self, totals: Totals) -> dict[str, Metric]:
        metrics = self.group_metrics(totals, "")
        for group in self.groups:
            of_group = self.group_metrics(totals, group)
            metrics |= {f"{name}, {group}": of_group[name] for name in ("accuracy", "F1")}
        return metrics

    def faults(self, question: Question, answer: Answer) -> list[tuple[int, int]]:
        return [] if self.said(answer) == question.truth else [(0, len(answer.text))]

    def describe_truth(self, question: Question) -> str:
        return "yes" if question.truth else "no"
