"""Forces a lesson's answer through the plain model, and through the serving formula."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.loss import Weights, loss
from vllm_pti.calibration.marks import Marker, Marks
from vllm_pti.images import read_image
from vllm_pti.local_model import LocalModel, Opened
from vllm_pti.words import ObjectWords

CANDIDATES = 2048  # Tokens that an answer's loss looks at. The others have next to no chance.
OBJECT_BONUS = 4  # In nats, when those are chosen.
KEPT_BYTES = 3 * 2**30


class PlainPass(NamedTuple):
    opened: Opened
    candidates: Tensor
    logits: Tensor  # [positions, candidates]
    marks: Marks

    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (self.opened.rows, self.logits, *self.marks))


class Forcing:
    def __init__(self, local: LocalModel, words: ObjectWords, weights: Weights) -> None:
        self.local, self.weights = local, weights
        self.marker = Marker(local.processor.tokenizer, words)
        # Each pass needs every lesson once, so evicting one for another would only lose hits.
        self.kept: dict[Lesson, PlainPass] = {}
        self.room = KEPT_BYTES

    def loss(self, lesson: Lesson, directions: Tensor) -> Tensor:
        plain = self.kept.get(lesson) or self.plain_pass(lesson, self.tokens(lesson))
        if lesson not in self.kept and plain.size() < self.room:
            self.kept[lesson] = plain
            self.room -= plain.size()
        logits = plain.logits, self.steered_logits(plain, directions)
        before, after = (x.log_softmax(-1, torch.float32) for x in logits)
        return loss(before, after, plain.marks, lesson.verdict, self.weights)

    @torch.no_grad()
    def total_loss(self, lessons: Iterable[Lesson], directions: Tensor) -> float:
        return sum(float(self.loss(lesson, directions)) for lesson in lessons)

    def tokens(self, lesson: Lesson) -> list[int]:
        tokenizer = self.local.processor.tokenizer
        answer = tokenizer.encode(lesson.answer, add_special_tokens=False)
        return answer + [tokenizer.eos_token_id] * (lesson.complete or not answer)

    @torch.no_grad()
    def plain_pass(self, lesson: Lesson, answer: list[int]) -> PlainPass:
        local, marker = self.local, self.marker
        inputs = local.encode(read_image(lesson.view.image), lesson.prompt, lesson.system)
        opened = local.open_answer(inputs, answer)
        logits = local.model(**opened.inputs()).logits[0]

        nearness = (logits - logits.amax(1, keepdim=True)).amax(0)
        nearness[list(marker.endings[()])] += OBJECT_BONUS
        nearness[[*answer, *marker.verdicts, local.processor.tokenizer.eos_token_id]] = torch.inf
        candidates = nearness.topk(min(CANDIDATES, len(nearness))).indices
        marks = marker.mark(answer, candidates.tolist(), lesson.view)
        marks = Marks(*(tensor.to(logits.device) for tensor in marks))
        return PlainPass(opened, candidates, logits[:, candidates], marks)

    def steered_logits(self, plain: PlainPass, directions: Tensor) -> Tensor:
        model = self.local.model
        head = model.lm_head.named_parameters("lm_head")
        smaller = {name: tensor[plain.candidates] for name, tensor in head}
        inputs = plain.opened.inputs(directions)
        return functional_call(model, smaller, kwargs=inputs, tie_weights=False).logits[0]
