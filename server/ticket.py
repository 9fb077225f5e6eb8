"""Carries one HTTP request's `pti` field to each call that it makes to the engine."""

from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, takewhile
from operator import eq
from typing import Any

from vllm import SamplingParams
from vllm.engine.protocol import EngineClient
from vllm.exceptions import VLLMValidationError

from vllm_pti.catalog import Steering
from vllm_pti.errors import PTIError
from vllm_pti.order import KEY, Order
from vllm_pti.sadt.probe import PROBE_KEY
from vllm_pti.strengths import Strengths


@dataclass
class Ticket:
    steering: Steering
    steerable: bool = True  # False on a route that could not say how it was steered.
    # The tokens up to where the assistant's turn opens. Beam search sends ever longer prompts.
    opening: list[int] | None = None
    reason: str | None = "the request did not reach the engine"

    def apply(self, prompt: dict[str, Any], params: SamplingParams) -> SamplingParams:
        images = prompt.get("mm_placeholders", {}).get("image")
        if not images:
            self.reason = "the request has no image"
            return params
        if not self.steerable:
            raise PTIError(
                "pti: this server steers by default, and this route cannot be steered; "
                'use /v1/chat/completions, or send "pti": false',
                "pti",
            )
        if not self.steering.steers:
            self.settle()
            return params
        tokens = prompt["prompt_token_ids"]
        self.opening = self.opening or list(tokens)
        # An answer's first word can merge with the last token of the opening.
        length = sum(takewhile(bool, map(eq, self.opening, tokens)))
        order = Order(**dict(self.steering), prompt_length=length)
        order.boundary(len(tokens), images)
        self.settle()
        return order.attach(params)

    def settle(self) -> None:
        """Notes that the prompt has an image, so that only its strengths decide."""
        self.reason = None if self.steering.steers else "all four strengths are zero"

    def report(self) -> dict[str, Any]:
        """The response's `pti` field."""
        strengths = Strengths.both(0.0, 0.0) if self.reason else self.steering.strengths
        report = {"applied": not self.reason, "vectors": self.steering.vectors, **dict(strengths)}
        return report | {"reason": self.reason} if self.reason else report


current_ticket: ContextVar[Ticket | None] = ContextVar("pti_ticket", default=None)


class SteeringClient:
    """Stands between vLLM's handlers and the engine, where a prompt's tokens are first known."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # The token-in route takes raw sampling parameters from its client.
            for key in {KEY, PROBE_KEY}.intersection(sampling_params.extra_args or ()):
                raise PTIError(f"extra_args.{key}: reserved", f"extra_args.{key}")
            if ticket := current_ticket.get():
                sampling_params = ticket.apply(prompt, sampling_params)
        except PTIError as error:
            forget_media(self._client, prompt)
            raise bad_request(error) from None
        return self._client.generate(prompt, sampling_params, *args, **kwargs)


def forget_media(client: EngineClient, prompt: Any) -> None:
    """For a prompt that is refused. vLLM has noted them as sent, and would not send them again."""
    if (cache := client.renderer.mm_processor_cache) is not None:
        for mm_hash in chain(*prompt.get("mm_hashes", {}).values()):
            cache.invalidate(mm_hash)


def bad_request(error: PTIError) -> VLLMValidationError:
    """vLLM answers its own validation error with a 400 in OpenAI's shape."""
    return VLLMValidationError(str(error), parameter=error.field)
