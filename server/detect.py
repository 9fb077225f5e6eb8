"""`POST /v1/sadt/detect`."""

from typing import Annotated, Any

from fastapi import Body, Request, Response
from fastapi.responses import JSONResponse
from pydantic import StrictStr
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.api_utils import with_cancellation

from vllm_pti.errors import PTIError, parse
from vllm_pti.sadt.options import CHAT_FIELDS, Check

from .ticket import bad_request, current_ticket


class Detection(Check):
    text: StrictStr
    messages: list[Any]


@with_cancellation
async def detect_objects(body: Annotated[dict[str, Any], Body()], raw_request: Request) -> Response:
    """Says which objects in `text`, an answer to `messages`, are probably not in the images."""
    try:
        asked = parse(Detection, {key: body[key] for key in body.keys() - CHAT_FIELDS}, "")
        fields = {key: body[key] for key in body.keys() & CHAT_FIELDS}
        chat = parse(ChatCompletionRequest, fields | {"messages": asked.messages}, "")
        opened = await raw_request.app.state.openai_serving_chat.inquire(chat, raw_request, asked)
        if isinstance(opened, ErrorResponse):
            return JSONResponse(opened.model_dump(), opened.error.code)
        report = await opened[0].of_text(asked.text)
    except PTIError as error:
        raise bad_request(error) from None
    if ticket := current_ticket.get():
        ticket.has_image.append(True)
    return JSONResponse(report.to_json())
