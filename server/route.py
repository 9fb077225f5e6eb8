"""Wraps vLLM's own routes: reads `pti` on the way in, and reports it on the way out."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from vllm_pti.errors import PTIError
from vllm_pti.options import Options
from vllm_pti.order import KEY
from vllm_pti.sadt.probe import PROBE_KEY

from .media import Intake, current_intake
from .metrics import STEERED
from .ticket import Steered, Ticket, bad_request, current_ticket

CHAT_PATH, DETECT_PATH = "/v1/chat/completions", "/v1/sadt/detect"
CHECKED_PATHS = (CHAT_PATH, DETECT_PATH, "/invocations")
STEERED_PATHS = (*CHECKED_PATHS, f"{CHAT_PATH}/batch", "/v1/responses", "/v1/messages")
# Ours, and two that vLLM takes for objects although `vllm_xargs` can hold none.
RESERVED_XARGS = (KEY, PROBE_KEY, "kv_transfer_params", "ec_transfer_params")
# Validating millions of small messages would hold up every other client.
MAX_MARKS = {"{": 100_000, "[": 100_000, ",": 4_000_000}


class PTIRoute(APIRoute):
    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """This ends only when a stream has."""
        state = scope["app"].state
        intake = Intake(state.pti_downloader, state.pti_settings.max_request_bytes)
        current_intake.set(intake)
        try:
            await super().handle(scope, receive, send)
        finally:
            state.engine_client.forget_media(intake.unsent)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        stock = super().get_route_handler()

        async def steered(request: Request) -> Response:
            try:
                ticket = await read_ticket(request, self.path)
            except PTIError as error:
                raise bad_request(error) from None
            current_ticket.set(ticket)
            response = await stock(request)
            if ticket and ticket.steerable and response.status_code == 200:
                add_report(response, report := ticket.report())
                STEERED.labels(report.vectors).inc(report.applied)
            return response

        return steered


async def read_body(request: Request) -> dict[str, Any]:
    """Starlette keeps what it parsed for the stock route, which also reports a malformed body."""
    if "json" not in request.headers.get("content-type", "application/json").lower():
        return {}
    for mark, limit in MAX_MARKS.items():
        if (await request.body()).count(mark.encode()) > limit:
            raise PTIError(f"The body has too many values: over {limit:,} of {mark!r}.")
    try:
        body = await request.json()
    except ValueError, RecursionError:
        return {}
    return body if isinstance(body, dict) else {}


async def read_ticket(request: Request, path: str) -> Ticket | None:
    body, state = await read_body(request), request.app.state
    if path not in CHECKED_PATHS and body.get("sadt") not in (None, False):
        raise PTIError(f"sadt: this route cannot check; use {CHAT_PATH}", "sadt")
    xargs = body.get("vllm_xargs")
    for key in xargs if isinstance(xargs, dict) else ():
        if key in RESERVED_XARGS or key == "pti" or key.startswith("pti_"):
            field = f"vllm_xargs.{key}"
            raise PTIError(f"{field}: reserved; steering is asked for by the `pti` field", field)

    options = Options.from_field(body.get("pti"), state.pti_settings.default)
    if options is None:
        return None
    if path not in STEERED_PATHS and body.get("pti") is not None:
        raise PTIError(f"pti: this route cannot be steered; use {CHAT_PATH}", "pti")
    return Ticket(state.pti_catalog.resolve(options), steerable=path in STEERED_PATHS)


def with_report(json_object: str, report: Steered) -> str:
    """Adds the last field to serialised JSON, whose logprobs can be too long to parse again."""
    head, _, tail = json_object.rpartition("}")
    return f'{head},"pti":{report.model_dump_json(exclude_defaults=True)}}}{tail}'


def add_report(response: Response, report: Steered) -> None:
    if isinstance(response, StreamingResponse):
        response.body_iterator = report_on_first_chunk(response.body_iterator, report)
    else:
        response.body = with_report(bytes(response.body).decode(), report).encode()
        response.headers["content-length"] = str(len(response.body))


async def report_on_first_chunk(events: Any, report: Steered) -> AsyncIterator[str]:
    async with aclosing(events):
        async for event in events:
            if "data: {" in event:
                yield with_report(event, report)
                break
            yield event
        async for event in events:
            yield event
