"""Carries one HTTP request's `pti` field to each call that it makes to the engine."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from secrets import token_hex
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError

from vllm_pti.catalog import Steering
from vllm_pti.errors import PTIError
from vllm_pti.order import Order
from vllm_pti.strengths import Strengths


class Steered(Strengths):
    """A response's `pti` field."""

    applied: bool
    vectors: str
    reason: str | None = None  # Why it was not applied.
    unsteered: list[int] | None = None  # A batch's chats that have no image.


@dataclass
class Ticket:
    """It learns of each prompt as that is rendered, since a response may begin before it runs."""

    steering: Steering
    steerable: bool = True  # False on a route that could not say how it was steered.
    has_image: list[bool] = field(default_factory=list)  # For each conversation.
    orders: dict[tuple[int, ...], Order] = field(default_factory=dict)  # By prompt.
    secret: str = field(default_factory=token_hex)

    def note(self, prompt: dict[str, Any], opening: list[int] | None = None) -> None:
        """`opening` is the prompt up to the assistant's turn, if it goes on into that."""
        images, tokens = images_in(prompt), prompt["prompt_token_ids"]
        self.has_image.append(bool(images))
        if images and self.steering.steers:
            # An answer's first word can merge with the last token of the opening.
            length = sum(takewhile(bool, map(eq, opening or tokens, tokens, strict=False)))
            order = self.orders[tuple(tokens)] = Order(**dict(self.steering), prompt_length=length)
            order.boundary(len(tokens), images)

    def apply(self, prompt: dict[str, Any], params: SamplingParams) -> SamplingParams:
        if not (images_in(prompt) and self.steering.steers):
            return params
        if not self.orders:
            raise PTIError(
                "pti: this server steers by default, and this route cannot be steered; "
                'use /v1/chat/completions, or send "pti": false',
                "pti",
            )
        if not (order := self.orders.get(tuple(prompt["prompt_token_ids"]))):
            # Beam search sends ever longer prompts, of a request that has only one.
            order = next(reversed(self.orders.values())).model_copy(update={"search": self.secret})
        return order.attach(params)

    def report(self) -> Steered:
        reason = None if self.steering.steers else "all four strengths are zero"
        reason = reason if any(self.has_image) else "the request has no image"
        strengths = Strengths.both(0.0, 0.0) if reason else self.steering.strengths
        plain = [index for index, has_image in enumerate(self.has_image) if not has_image]
        return Steered(
            applied=not reason,
            vectors=self.steering.vectors,
            reason=reason,
            unsteered=None if reason else plain or None,
            **dict(strengths),
        )


current_ticket: ContextVar[Ticket | None] = ContextVar("pti_ticket", default=None)


def images_in(prompt: dict[str, Any]) -> list[Any]:
    return prompt.get("mm_placeholders", {}).get("image", [])


def bad_request(error: PTIError) -> VLLMValidationError:
    """vLLM answers its own validation error with a 400 in OpenAI's shape."""
    return VLLMValidationError(str(error), parameter=error.field)
