"""Tries settings on the images that were held back."""

from collections.abc import Sequence
from typing import Any

from vllm_pti.calibration.choice import Figures
from vllm_pti.coco import Dataset, Sample
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.benchmark import Answer, Benchmark, Question
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.pope import Pope
from vllm_pti.evaluation.runner import Protocol, Runner
from vllm_pti.evaluation.scores import score
from vllm_pti.words import ObjectWords

# Prompts that fitting never sees. They are lightly sampled, because an image's greedy answers are
# nearly the same under any of them, and so share their luck.
UNSEEN = ["Describe everything in this picture in detail.", "Can you describe this image?"]
TEMPERATURE = 0.3
SAMPLED_TOKENS = 320


class Trial:
    def __init__(
        self, dataset: Dataset, held: Sequence[Sample], words: ObjectWords, max_tokens: int
    ) -> None:
        self.chair = Chair(held, words, [PROMPT, *UNSEEN])
        self.pope = Pope.build(dataset, held, words)
        greedy = Protocol.at(0, max_tokens)
        sampled = Protocol.at(TEMPERATURE, min(max_tokens, SAMPLED_TOKENS))
        self.asked = [(q, greedy if q.text == PROMPT else sampled) for q in self.chair.questions]
        self.asked += [(q, Protocol.at(0, Pope.max_tokens)) for q in self.pope.questions]

    def descriptions(self, runner: Runner, pti: Any) -> list[tuple[Question, Answer]]:
        asked = self.asked[: len(self.chair.questions)]
        return list(zip(self.chair.questions, runner.ask(asked, {"": pti})[""], strict=True))

    def run(self, runner: Runner, settings: dict[str, Any]) -> dict[str, Figures]:
        trials: dict[str, Figures] = {}
        split = len(self.chair.questions)
        for name, answers in runner.ask(self.asked, settings).items():
            trials[name] = figures = measure(self.chair, answers[:split])
            if self.pope.questions:  # With one class, nothing absent can be asked about.
                figures["POPE accuracy"] = measure(self.pope, answers[split:])["accuracy"]
        return trials


def measure(benchmark: Benchmark, answers: list[Answer]) -> dict[str, float]:
    scores = score(benchmark, {"": answers})[""]
    return {metric: round(figure.value or 0.0, 2) for metric, figure in scores.items()}
