"""vLLM's chat handler, which also reads the `sadt` field and adds a report to each choice."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any, cast

from fastapi import Request
from vllm import RequestOutput
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.renderers import BaseRenderer

from vllm_pti.detector import Detector
from vllm_pti.errors import PTIError
from vllm_pti.sadt.detect import prepare
from vllm_pti.sadt.options import Check, Repair, read_field
from vllm_pti.sadt.scene import Scene, Served

from .client import SteeringClient
from .inquiry import Inquiry
from .ticket import bad_request, current_ticket

# With these, the text that comes back is not simply an answer to the whole prompt.
UNCHECKABLE = ("continue_final_message", "echo", "truncate_prompt_tokens")
# A repaired text was not generated in one piece, and only plain content is repaired.
UNREPAIRABLE = ("logprobs", "use_beam_search", "tools")

# The inquiry of the chat in hand, and its conversation as vLLM parsed it.
current: ContextVar[tuple[Inquiry, Any] | None] = ContextVar("sadt_inquiry", default=None)


class Proxy:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)


class Tokenising(Proxy):
    """A renderer that stops before it processes images, which it has then fetched only once."""

    async def render_chat_async(self, chats: Any, template: Any, *args: Any, **kwargs: Any) -> Any:
        render: Any = BaseRenderer.render_chat_async
        conversations, (prompt,) = await render(self, chats, template, *args, **kwargs)
        return conversations, [prompt | {"template": template}]

    async def process_for_engine_async(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        return prompt


class RepairingClient(Proxy):
    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = self.stock.generate(prompt, sampling_params, *args, **kwargs)
        if (opened := current.get()) and isinstance(opened[0].check, Repair):
            return opened[0].repaired(outputs, deepcopy(sampling_params))
        return outputs


class CheckedChat(OpenAIServingChat):
    client: SteeringClient
    served: Served
    tokenising: OpenAIServingChat

    @classmethod
    def adopt(
        cls, handler: OpenAIServingChat, client: SteeringClient, detector: Detector | None
    ) -> None:
        """The server builds its handler with no way to choose the class."""
        tokenising = copy(handler)
        tokenising.online_renderer = copy(handler.online_renderer)
        tokenising.online_renderer.renderer = cast(Any, Tokenising(handler.renderer))
        handler.__class__ = cls
        self = cast(CheckedChat, handler)
        self.client, self.tokenising = client, tokenising
        self.engine_client = cast(EngineClient, RepairingClient(client))
        self.served = Served(client.vllm_config, self.renderer, detector)

    async def inquire(
        self, request: ChatCompletionRequest, raw_request: Request | None, check: Check
    ) -> tuple[Inquiry, Any] | ErrorResponse:
        repairs = isinstance(check, Repair)
        for field in UNCHECKABLE + UNREPAIRABLE * repairs:
            if getattr(request, field):
                raise PTIError(f"sadt: {check.mode} does not work with {field}", field)
        if repairs and self.parser_cls and self.parser_cls.reasoning_parser_cls:
            raise PTIError("sadt: mitigate does not work with --reasoning-parser", "sadt")
        await asyncio.to_thread(prepare, self.served, check)
        rendered: Any = await self.tokenising.render_chat_request(request)
        if isinstance(rendered, ErrorResponse):
            return rendered
        (conversation, (prompt,)), ticket = rendered, current_ticket.get()
        served = replace(self.served, template=prompt.pop("template"))
        scene = Scene(served, prompt, ticket.steering if ticket else None)
        inherited = {
            "lora_request": self._maybe_get_adapters(request, supports_default_mm_loras=True),
            "priority": self._get_priority(request, raw_request),
            "data_parallel_rank": self._get_data_parallel_rank(raw_request),
        }
        return Inquiry(self.client, scene, check, inherited), conversation

    async def create_chat_completion(
        self, request: ChatCompletionRequest, raw_request: Request | None = None
    ) -> Any:
        try:
            check = read_field((request.model_extra or {}).get("sadt"))
            opened = await self.inquire(request, raw_request, check) if check else None
        except PTIError as error:
            raise bad_request(error) from None
        if isinstance(opened, ErrorResponse):
            return opened
        current.set(opened)
        return await super().create_chat_completion(request, raw_request)

    async def render_chat_request(self, request: ChatCompletionRequest) -> Any:
        if not (opened := current.get()):
            return await super().render_chat_request(request)
        inquiry, conversation = opened
        prompts: Any = await self.renderer.render_cmpl_async([cast(Any, inquiry.scene.prompt)])
        if ticket := current_ticket.get():
            ticket.note(*prompts)
        return conversation, prompts

    async def chat_completion_full_generator(
        self, request: ChatCompletionRequest, result_generator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        stock, tokens = super().chat_completion_full_generator, defaultdict[int, list[int]](list)
        if not (opened := current.get()):
            return await stock(request, result_generator, *args, **kwargs)
        response: Any = await stock(request, noting(result_generator, tokens), *args, **kwargs)
        choices = getattr(response, "choices", [])
        checks = (opened[0].of_answer(c.index, c.message.content, tokens[c.index]) for c in choices)
        for choice, report in zip(choices, await asyncio.gather(*checks), strict=True):
            choice.sadt = report.to_json()
        if choices:
            for name, count in opened[0].usage(dict(response.usage)).items():
                setattr(response.usage, name, count)
        return response

    def chat_completion_stream_generator(
        self, request: ChatCompletionRequest, result_generator: Any, *args: Any, **kwargs: Any
    ) -> Any:
        stock, tokens = super().chat_completion_stream_generator, defaultdict[int, list[int]](list)
        if not (opened := current.get()):
            return stock(request, result_generator, *args, **kwargs)
        return with_reports(
            stock(request, noting(result_generator, tokens), *args, **kwargs), opened[0], tokens
        )


async def noting(outputs: Any, tokens: dict[int, list[int]]) -> AsyncIterator[RequestOutput]:
    """A stream's outputs are deltas, and any other chat has only one."""
    async with aclosing(outputs):
        async for output in outputs:
            for choice in output.outputs:
                tokens[choice.index] += choice.token_ids
            yield output


async def with_reports(
    events: Any, inquiry: Inquiry, tokens: dict[int, list[int]]
) -> AsyncIterator[str]:
    """A choice's report is in its last delta."""
    texts: dict[int, str] = defaultdict(str)
    async with aclosing(events):
        async for event in events:
            chunk = json.loads(event.removeprefix("data: ")) if event.startswith("data: {") else {}
            changed = False
            for choice in chunk.get("choices", ()):
                index, delta = choice["index"], choice["delta"]
                texts[index] += delta.get("content") or ""
                if choice.get("finish_reason"):
                    report = await inquiry.of_answer(index, texts[index], tokens[index])
                    delta["sadt"] = report.to_json()
                    changed = True
            if chunk.get("usage"):
                chunk["usage"], changed = inquiry.usage(chunk["usage"]), True
            yield f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" if changed else event
