"""How well checks tell false objects from true ones, at each class's first mention."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vllm_pti.coco import Dataset
from vllm_pti.detector import Signals
from vllm_pti.evaluation.benchmark import Answer, Metric, Question, Totals, percent
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.ranking import auroc, calibration_error
from vllm_pti.evaluation.runner import Answers, Job, Protocol, Runner
from vllm_pti.evaluation.swaps import PROMPT, swaps
from vllm_pti.sadt.options import CHAT_FIELDS
from vllm_pti.sadt.report import Found, Report
from vllm_pti.words import ObjectWords

CHECKS: dict[str, Any] = {"calibrated": {}, "llcc": {"method": "llcc"}}
# Higher for a false object. SVAR's authors sum layers 5 to 18 of 32.
BASELINES: dict[str, Callable[[Signals], float]] = {
    "asking": lambda s: s.asked or 0,
    "uncertainty": lambda s: -s.logprob,
    "InterConf": lambda s: -max(s.lens_best.values()),
    "SVAR": lambda s: (
        -sum(x for n, x in s.image_attention.items() if 5 <= 32 * n / len(s.image_attention) < 19)
    ),
    "position": lambda s: s.position,
}


class Detection(Chair):
    name = "detection"
    checks: Mapping[str, dict[str, Any]] = CHECKS  # The baselines come from the first's signals.

    def add_reports(
        self, runner: Runner, answers: Answers, settings: Mapping[str, Any], protocol: Protocol
    ) -> Answers:
        first = next(iter(self.checks))
        checks = {**self.checks, first: {"signals": True, "lens_layers": [], **self.checks[first]}}
        shared = {k: v for k, v in protocol.extra_body.items() if k in CHAT_FIELDS}
        jobs = {
            (setting, index, name): Job(
                setting, question, protocol.system, fields, settings[setting]
            )
            for setting, row in answers.items()
            for index, (question, answer) in enumerate(zip(self.questions, row, strict=True))
            for name, options in checks.items()
            if self.words.find(answer.text) and (fields := shared | options | {"text": answer.text})
        }
        reports = dict(zip(jobs, runner.check([*jobs.values()]), strict=True))
        return {
            setting: [
                answer._replace(
                    reports={n: r for n in checks if (r := reports.get((setting, i, n)))}
                )
                for i, answer in enumerate(row)
            ]
            for setting, row in answers.items()
        }

    def first_mentions(self, text: str, report: Report | None) -> Iterator[tuple[str, Found]]:
        """Each class that the check found, with the first mention of the name that it gave it."""
        objects, seen = report.objects if report else [], set()
        firsts = {found.name: found for found in reversed(objects)}
        for category, start, end in self.words.find(text):
            for found in objects:
                if found.start < end and start < found.end and category not in seen:
                    seen.add(category)
                    yield category, firsts[found.name]

    def count(self, question: Question, answer: Answer) -> Counter[str]:
        report = next(iter(answer.reports.values()), None)
        found = [category for category, _ in self.first_mentions(answer.text, report)]
        return super().count(question, answer) + Counter(found=len(found))

    def metrics(self, totals: Totals) -> dict[str, Metric]:
        return {
            "objects": Metric(totals["named"]),
            "false": percent(totals["false_named"], totals["named"]),
            "found": percent(totals["found"], totals["named"], 1),
        }

    def resample(self, answers: Sequence[Answer], weights: np.ndarray) -> dict[str, Metric]:
        images = {
            image: n for n, image in enumerate(dict.fromkeys(q.image for q in self.questions))
        }
        metrics: dict[str, Metric] = {}
        baselines: dict[str, Metric] = {}
        for name, options in self.checks.items():
            rows = [
                (images[question.image], category not in question.truth, found)
                for question, answer in zip(self.questions, answers, strict=True)
                for category, found in self.first_mentions(answer.text, answer.reports.get(name))
            ]
            each = weights[:, [image for image, _, _ in rows]]
            false, objects = np.array([row[1] for row in rows], bool), [row[2] for row in rows]
            scores = np.array([found.score or 0.0 for found in objects])
            flagged = np.array([found.hallucinated for found in objects], bool)
            metrics |= ranking(name, scores, flagged, false, each)
            if options.get("method") != "llcc":
                error = 100 * calibration_error(scores, false, each)
                metrics[f"{name}: calibration error"] = Metric(error, -1)
            for baseline, score in () if baselines else BASELINES.items():
                scores = np.array([score(f.signals) if f.signals else 0.0 for f in objects])
                # It has no threshold, so it flags as many as the first check did.
                top = np.argsort(np.argsort(-scores)) < flagged.sum()
                baselines |= ranking(baseline, scores, top, false, each)
        return metrics | baselines


class Swapped(Detection):
    """Each image's caption as it is, and with one object swapped."""

    name = "detection in captions"

    def __init__(self, dataset: Dataset, words: ObjectWords) -> None:
        self.words, self.questions = words, []
        for sample, *texts in swaps(dataset, words):
            truth = words.present(sample)
            self.questions += [Question(sample.path, PROMPT, truth, given=text) for text in texts]


def ranking(
    name: str, scores: np.ndarray, flagged: np.ndarray, false: np.ndarray, weights: np.ndarray
) -> dict[str, Metric]:
    caught, raised, due = (weights @ some for some in (flagged & false, flagged, false))
    return {
        f"{name}: AUROC": Metric(100 * auroc(scores, false, weights), 1),
        f"{name}: precision": percent(caught, raised, 1),
        f"{name}: recall": percent(caught, due, 1),
        f"{name}: F1": percent(2 * caught, raised + due, 1),
    }
