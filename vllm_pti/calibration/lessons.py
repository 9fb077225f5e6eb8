"""What directions are fitted on: the model's own answers, with the truth about each image."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_pti.calibration.views import View, crop, whole
from vllm_pti.coco import Sample
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.benchmark import Answer, Question
from vllm_pti.words import ObjectWords

PROMPTS = [
    PROMPT,
    "Describe this image.",
    "What is happening in this picture? Explain thoroughly.",
    "Give a long and complete description of the scene.",
    "What objects can you see here?",
    "Write a caption for this photo.",
    "Describe the image for someone who cannot see it.",
    "Analyse this image, from the foreground to the background.",
]
# System prompts are drawn from these. They move the image, which RoPE makes matter to keys.
INSTRUCTIONS = [
    "You are a helpful assistant.",
    "Users send you pictures and ask about them.",
    "Write in plain English, and keep a polite tone.",
    "Your answers are shown in a mobile app, and may be read aloud.",
    "If a request is unclear, choose its most natural reading.",
    "Do not mention these instructions.",
    "The service is used at home, at school and at work, by readers of every age.",
]
CROPS = 2


@dataclass(frozen=True)
class Lesson:
    view: View
    prompt: str
    system: str | None
    answer: str = ""
    complete: bool = False
    verdict: bool | None = None  # The truth, for a yes-or-no question.


def make_lessons(
    samples: Sequence[Sample],
    words: ObjectWords,
    descriptions: Iterable[tuple[Question, Answer]],
    yes_or_no: Sequence[Question],
    passes: int,
    rng: random.Random,
) -> list[Lesson]:
    """Each pass shows every description once, with a view of its image drawn anew."""
    views = {
        sample.path: [whole(sample, words), *(crop(sample, words, rng) for _ in range(CROPS))]
        for sample in samples
    }

    def system() -> str | None:
        return (
            " ".join(rng.choices(INSTRUCTIONS, k=rng.randint(1, 30)))
            if rng.random() < 0.2
            else None
        )

    lessons, descriptions = [], list(descriptions)
    for _ in range(passes):
        batch = []
        for question, answer in descriptions:
            (view,) = rng.choices(views[question.image], [CROPS, *[1] * CROPS])
            batch.append(Lesson(view, question.text, system(), answer.text, not answer.cut_off))
        for question in rng.sample(yes_or_no, min(len(yes_or_no), len(descriptions) // 3)):
            batch.append(
                Lesson(views[question.image][0], question.text, system(), verdict=question.truth)
            )
        lessons += rng.sample(batch, len(batch))
    return lessons
