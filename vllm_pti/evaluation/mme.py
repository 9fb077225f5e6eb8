"""MME's four hallucination tasks. Each image has two questions, and a bonus for getting both."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Metric, Question, Totals, ratio
from vllm_pti.evaluation.yes_no import YesNo
from vllm_pti.files import Folder, read_lines

TASKS = ("existence", "count", "position", "color")


class Mme(YesNo):
    name = "mme"

    def __init__(self, folder: Path, images: Folder) -> None:
        self.questions = []
        for task in TASKS:
            path = folder / f"{task}.txt"
            for number, line in read_lines(path):
                fields = [field.strip() for field in line.strip().split("\t")]
                if len(fields) != 3 or fields[2].lower() not in ("yes", "no"):
                    raise PTIError(
                        f"{path}, line {number}: expected image<TAB>question<TAB>Yes|No."
                    )
                image = images.find(fields[0], path, hint=task)
                self.questions.append(Question(image, fields[1], fields[2].lower() == "yes", task))
        for (image, task), count in Counter((q.image, q.group) for q in self.questions).items():
            if count != 2:
                raise PTIError(
                    f"{folder / task}.txt should ask two questions of {image}, not {count}."
                )

    def count_image(self, answered: Sequence[tuple[Question, Answer]]) -> Counter[str]:
        counts = super().count_image(answered)
        for task in TASKS:
            counts[f"{task}/pairs"] = counts[f"{task}/asked"] // 2
            counts[f"{task}/right pairs"] = counts[f"{task}/right"] // 2
        return counts

    def metrics(self, totals: Totals) -> dict[str, Metric]:
        scores = {
            task: 100 * ratio(totals[f"{task}/right"], totals[f"{task}/asked"])
            + 100 * ratio(totals[f"{task}/right pairs"], totals[f"{task}/pairs"])
            for task in self.groups
        }
        scores = {"total": np.sum(list(scores.values()), axis=0), **scores}
        overall = self.group_metrics(totals, "")
        return {task: Metric(score, 1) for task, score in scores.items()} | {
            name: overall[name] for name in ("says yes", "no verdict")
        }
