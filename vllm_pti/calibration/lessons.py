"""What directions are fitted on: the model's own answers, with the truth about each image."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from vllm_pti.calibration.views import View
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.benchmark import Question
from vllm_pti.evaluation.runner import PLAIN, Protocol, Runner

LONG_PROMPTS = [
    PROMPT,
    "Describe this image.",
    "What is happening in this picture? Explain thoroughly.",
    "Give a long and complete description of the scene.",
    "Describe the image for someone who cannot see it.",
    "Analyse this image, from the foreground to the background.",
]
SHORT_PROMPTS = [
    "What objects can you see here?",
    "Write a caption for this photo.",
    "What is in the background?",
    "Where was this taken?",
    "Which colour stands out most?",
    "How many things are in the foreground?",
    "Answer in JSON, with the keys scene and mood.",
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
WITH_SYSTEM_PROMPT = 0.2


class Lesson(NamedTuple):
    view: View
    prompt: str
    answer: str = ""
    complete: bool = True
    system: str | None = None
    verdict: bool | None = None  # The truth, for a yes-or-no question.


def describe(
    runner: Runner,
    wholes: Sequence[View],
    crops: Sequence[View],
    max_tokens: int,
    rng: random.Random,
) -> list[Lesson]:
    """Most objects are first named early, so only the answers that teach about loops run long."""
    kinds = [
        (wholes, [PROMPT], 0, 384),
        (wholes, SHORT_PROMPTS, 0, 48),
        ([*wholes, *crops], LONG_PROMPTS, 0.5, 208),
    ]
    asked = [
        (Question(view.image, rng.choice(prompts), view), Protocol.at(heat, min(n, max_tokens)))
        for views, prompts, heat, n in kinds
        for view in views
    ]
    return [
        Lesson(question.truth, question.text, answer.text, not answer.cut_off)
        for (question, _), answer in zip(
            asked, runner.ask(asked, {PLAIN: False})[PLAIN], strict=True
        )
    ]


def quiz(wholes: Sequence[View], questions: Sequence[Question], rng: random.Random) -> list[Lesson]:
    """About one of the yes-or-no `questions` for each image."""
    views = {view.image: view for view in wholes}
    chosen = rng.sample(questions, min(len(questions), len(wholes)))
    return [Lesson(views[q.image], q.text, verdict=q.truth) for q in chosen]


def add_system_prompts(lessons: Sequence[Lesson], rng: random.Random) -> list[Lesson]:
    return [
        lesson._replace(system=" ".join(rng.choices(INSTRUCTIONS, k=rng.randint(1, 35))))
        if rng.random() < WITH_SYSTEM_PROMPT
        else lesson
        for lesson in lessons
    ]
