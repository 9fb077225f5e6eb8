"""AMBER: descriptions checked against listed objects, and yes-or-no questions."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, RootModel

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Benchmark, Metric, Question, Totals, percent
from vllm_pti.evaluation.yes_no import YesNo
from vllm_pti.files import Folder, read_json, read_lines
from vllm_pti.words import Mention, WordFinder

GROUPS = {"hallucination": "existence", "attribute": "attribute", "relation": "relation"}


class Query(BaseModel):
    id: int
    image: str
    query: str


class Label(BaseModel):
    id: int
    type: str
    truth: list[str] | Literal["yes", "no"]
    hallu: list[str] = []


def read(folder: Path, images: Folder, generative: bool) -> list[tuple[Path, str, Label]]:
    """AMBER's repository keeps the queries one folder down from the labels."""
    source = next(folder.rglob("query_all.json"), folder / "query_all.json")
    labels = read_json(RootModel[list[Label]], folder / "annotations.json").root
    by_id, rows = {label.id: label for label in labels}, []
    for query in read_json(RootModel[list[Query]], source).root:
        if query.id not in by_id:
            raise PTIError(f"{folder / 'annotations.json'} has no label for query {query.id}.")
        if isinstance(by_id[query.id].truth, list) == generative:
            rows.append((images.find(query.image, source), query.query, by_id[query.id]))
    return rows


class AmberGenerative(Benchmark):
    name = "amber-generative"
    max_tokens = 512

    def __init__(self, folder: Path, images: Folder) -> None:
        self.questions = [Question(*row) for row in read(folder, images, generative=True)]
        self.related = read_json(RootModel[dict[str, list[str]]], folder / "relation.json").root
        self.safe = {line.strip() for _, line in read_lines(folder / "safe_words.txt")}
        self.finder = WordFinder({word: word for word in self.expand(self.related)})

    def expand(self, objects: Iterable[str]) -> set[str]:
        return {word for name in objects for word in (name, *self.related.get(name, []))}

    def false_mentions(self, question: Question, answer: Answer) -> list[Mention]:
        allowed = self.safe | self.expand(question.truth.truth)
        return [found for found in self.finder.find(answer.text) if found.category not in allowed]

    def count(self, question: Question, answer: Answer) -> Counter[str]:
        label, mentions = question.truth, self.finder.find(answer.text)
        false = self.false_mentions(question, answer)
        named = {mention.category for mention in mentions} - self.safe
        invented = {mention.category for mention in false}
        return Counter(
            mentions=len(mentions),
            false_mentions=len(false),
            false_answers=int(bool(false)),
            present=len(label.truth),
            covered=sum(bool(named & self.expand([name])) for name in label.truth),
            likely=len(label.hallu),
            likely_named=sum(bool(invented & self.expand([name])) for name in label.hallu),
        )

    def metrics(self, totals: Totals) -> dict[str, Metric]:
        return {
            "CHAIR": percent(totals["false_mentions"], totals["mentions"], -1),
            "Cover": percent(totals["covered"], totals["present"], 1),
            "Hal": percent(totals["false_answers"], totals["answers"], -1),
            "Cog": percent(totals["likely_named"], totals["likely"], -1),
        }

    def faults(self, question: Question, answer: Answer) -> list[tuple[int, int]]:
        return [(start, end) for _, start, end in self.false_mentions(question, answer)]

    def describe_truth(self, question: Question) -> str:
        return ", ".join(question.truth.truth)


class AmberDiscriminative(YesNo):
    name = "amber-discriminative"
    positive = False  # As in AMBER's own scorer.

    def __init__(self, folder: Path, images: Folder) -> None:
        self.questions = []
        for image, text, label in read(folder, images, generative=False):
            kind = label.type.removeprefix("discriminative-").split("-")[0]
            self.questions.append(
                Question(image, text, label.truth == "yes", GROUPS.get(kind, kind))
            )
