"""What stands before every route: the API key, the limits on a body, and a quiet log."""

import logging
from collections.abc import Awaitable

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from .playground import PAGES

# /ping is SageMaker's name for /health.
OPEN_PATHS = {"/health", "/ping", "/metrics", *PAGES}
# These log each request's exception, whose text can quote the prompt.
QUOTING_LOGGERS = ("vllm.entrypoints.anthropic.api_router", "vllm.renderers.hf")


class KeyGuard(AuthenticationMiddleware):
    """vLLM's own guards some prefixes, and leaves /invocations and /tokenize open."""

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "lifespan":
            path = scope["path"].removeprefix(scope.get("root_path", "")).removesuffix("/")
            if not (path in OPEN_PATHS or self.verify_token(Headers(scope=scope))):
                return JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        return self.app(scope, receive, send)


def without_quotes(record: logging.LogRecord) -> bool:
    """Leaves only the class of a logged exception."""
    if isinstance(record.args, tuple) and any(isinstance(a, Exception) for a in record.args):
        record.args = tuple(type(a) if isinstance(a, Exception) else a for a in record.args)
        record.exc_info = None
    return True


def guard(app: FastAPI, max_body_size: int) -> None:
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=max_body_size)
    if keys := [key for key in app.state.args.api_key or [envs.VLLM_API_KEY] if key]:
        app.add_middleware(KeyGuard, tokens=keys)
    for name in QUOTING_LOGGERS:
        logging.getLogger(name).addFilter(without_quotes)
