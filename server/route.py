"""Wraps vLLM's own routes: reads `pti` on the way in, and reports it on the way out."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_pti.errors import PTIError, parse
from vllm_pti.options import Options
from vllm_pti.order import KEY
from vllm_pti.sadt.probe import PROBE_KEY

from .ticket import Ticket, bad_request, current_ticket

CHAT_PATHS = ("/v1/chat/completions", "/invocations")
DETECT_PATH = "/v1/sadt/detect"
# Ours, and two that vLLM takes for objects although `vllm_xargs` can hold none.
RESERVED_XARGS = (KEY, PROBE_KEY, "kv_transfer_params", "ec_transfer_params")


class PTIRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        stock = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                ticket = await read_ticket(request, self.path)
            except PTIError as error:
                raise bad_request(error) from None
            current_ticket.set(ticket)
            response = await stock(request)
            if ticket and ticket.steerable and response.status_code == 200:
                add_report(response, ticket)
            return response

        return handle


async def read_body(request: Request) -> dict[str, Any]:
    """Starlette keeps what it parsed for the stock route, which also reports a malformed body."""
    if "json" not in request.headers.get("content-type", "application/json").lower():
        return {}
    try:
        body = await request.json()
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}


async def read_ticket(request: Request, path: str) -> Ticket | None:
    body, state = await read_body(request), request.app.state
    is_chat = path in (*CHAT_PATHS, DETECT_PATH)
    if not is_chat and body.get("sadt") not in (None, False):
        raise PTIError(f"sadt: this route cannot check; use {CHAT_PATHS[0]}", "sadt")
    xargs = body.get("vllm_xargs")
    for key in xargs if isinstance(xargs, dict) else ():
        if key in RESERVED_XARGS or key == "pti" or key.startswith("pti_"):
            field = f"vllm_xargs.{key}"
            raise PTIError(f"{field}: reserved; steering is asked for by the `pti` field", field)

    options = Options.from_field(body.get("pti"), state.pti_settings.default)
    if options is None:
        return None
    if not is_chat and body.get("pti") is not None:
        raise PTIError("pti: this route cannot be steered; use /v1/chat/completions", "pti")
    ticket = Ticket(state.pti_catalog.resolve(options), steerable=is_chat)
    if is_chat and body.get("continue_final_message"):
        ticket.opening = await render_opening(parse(ChatCompletionRequest, body, "body"), state)
    return ticket


async def render_opening(chat: ChatCompletionRequest, state: Any) -> list[int] | None:
    """The prompt that would have begun the message that is being continued."""
    if not chat.continue_final_message or len(chat.messages) < 2:
        return None
    if chat.messages[-1].get("role") != "assistant":
        return None
    if chat.truncate_prompt_tokens is not None:
        raise PTIError("pti: a continued message cannot be steered in a truncated prompt", "pti")
    chat.messages = chat.messages[:-1]
    chat.continue_final_message, chat.add_generation_prompt = False, True
    # The engine never sees this prompt, so the cache that it shares must not hear of its images.
    rendered = await state.online_renderer.render_chat(chat, skip_mm_cache=True)
    if isinstance(rendered, ErrorResponse):
        raise PTIError(rendered.error.message, rendered.error.param)
    _, (prompt,) = rendered
    return list(prompt["prompt_token_ids"])


def with_report(json_object: str, ticket: Ticket) -> str:
    """Adds the last field to serialised JSON, whose logprobs can be too long to parse again."""
    head, _, tail = json_object.rpartition("}")
    return f'{head},"pti":{json.dumps(ticket.report(), separators=(",", ":"))}}}{tail}'


def add_report(response: Response, ticket: Ticket) -> None:
    if isinstance(response, StreamingResponse):
        response.body_iterator = report_on_first_chunk(response.body_iterator, ticket)
    else:
        response.body = with_report(bytes(response.body).decode(), ticket).encode()
        response.headers["content-length"] = str(len(response.body))


async def report_on_first_chunk(events: Any, ticket: Ticket) -> AsyncIterator[str]:
    async with aclosing(events):
        async for event in events:
            if event.startswith("data: {"):
                yield with_report(event, ticket)
                break
            yield event
        async for event in events:
            yield event
