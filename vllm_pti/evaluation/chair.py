"""CHAIR: the objects that a description names, against those that are in the image."""

from collections import Counter
from collections.abc import Iterable, Sequence

from vllm_pti.coco import Sample
from vllm_pti.evaluation.benchmark import Answer, Benchmark, Metric, Question, Totals, percent
from vllm_pti.words import ObjectWords


class Chair(Benchmark):
    name = "chair"
    max_tokens = 512

    def __init__(
        self, samples: Iterable[Sample], words: ObjectWords, prompts: Sequence[str]
    ) -> None:
        self.words = words
        self.questions = [
            Question(sample.path, prompt, words.present(sample))
            for sample in samples
            for prompt in prompts
        ]

    def count(self, question: Question, answer: Answer) -> Counter[str]:
        named = [mention.category for mention in self.words.find(answer.text)]
        false = [category for category in named if category not in question.truth]
        return Counter(
            mentions=len(named),
            false_mentions=len(false),
            false_answers=int(bool(false)),
            named=len(set(named)),
            false_named=len(set(false)),
            present=len(question.truth),
        )

    def metrics(self, totals: Totals) -> dict[str, Metric]:
        false, found = totals["false_mentions"], totals["named"] - totals["false_named"]
        return {
            "CHAIRs": percent(totals["false_answers"], totals["answers"], -1),
            "CHAIRi": percent(false, totals["mentions"], -1),
            "CHAIRi, distinct": percent(totals["false_named"], totals["named"], -1),
            "recall": percent(found, totals["present"], 1),
            "F1": percent(2 * found, totals["named"] + totals["present"], 1),
            "PSH": percent(false - totals["false_answers"], false, -1),
        }

    def faults(self, question: Question, answer: Answer) -> list[tuple[int, int]]:
        mentions = self.words.find(answer.text)
        return [(start, end) for category, start, end in mentions if category not in question.truth]

    def describe_truth(self, question: Question) -> str:
        return ", ".join(sorted(question.truth))
