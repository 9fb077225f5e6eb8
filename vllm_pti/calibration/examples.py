"""What a detector is fitted on: the signals of objects that are known to be true or false."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm_pti.calibration.views import View, whole
from vllm_pti.coco import Dataset
from vllm_pti.detector import Signals
from vllm_pti.evaluation.benchmark import Question
from vllm_pti.evaluation.runner import Job, Runner
from vllm_pti.evaluation.swaps import PROMPT, swaps
from vllm_pti.sadt.claims import find_claims
from vllm_pti.words import ObjectWords


class Text(NamedTuple):
    view: View
    prompt: str
    text: str
    kind: str
    pti: Any = False


class Example(NamedTuple):
    signals: Signals
    false: bool
    kind: str
    origin: str


def captions(dataset: Dataset, words: ObjectWords) -> Iterator[Text]:
    for sample, *pair in swaps(dataset, words):
        yield from (Text(whole(sample, words), PROMPT, text, "captions") for text in pair)


def labels(text: Text, words: ObjectWords) -> dict[str, bool]:
    """Whether each name is false. A class that the word finder misses goes by its own word."""
    claims, named = find_claims(text.text).found, {}
    for category, start, end in words.find(text.text):
        if category not in text.view.unsure:
            whole_name = (c.name for c in claims if c.start <= start and c.end == end)
            named[next(whole_name, text.text[start:end].lower())] = (
                category not in text.view.present
            )
    return named


def read_examples(
    runner: Runner, texts: Sequence[Text], words: ObjectWords, layers: int
) -> list[Example]:
    """Each layer of the lens costs a pass through the LM head, and only late ones read as words."""
    options = {"method": "ask", "signals": True, "states": True}
    options["lens_layers"] = list(range(layers - layers // 4, layers + 1))
    labelled = [(text, named) for text in texts if (named := labels(text, words))]
    jobs = [
        Job(kind, Question(view.image, prompt, None), None, options | fields, pti)
        for (view, prompt, text, kind, pti), named in labelled
        for fields in [{"text": text, "objects": sorted(named)}]
    ]
    return [
        Example(found.signals, named[found.name], text.kind, text.view.origin)
        for (text, named), report in zip(labelled, runner.check(jobs), strict=True)
        for found in report.objects
        if found.signals and found.signals.asked is not None
    ]
