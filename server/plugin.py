"""The entry point that vLLM's server loads when VLLM_PLUGINS names `pti`."""

from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.routing import APIRoute
from starlette.datastructures import State
from vllm.engine.protocol import EngineClient
from vllm.entrypoints.serve.utils.api_utils import validate_json_request
from vllm.logger import init_logger
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY

from vllm_pti.engine import startup
from vllm_pti.errors import PTIError
from vllm_pti.settings import PLUGIN
from vllm_pti.strengths import MAX_STRENGTH

from .chat import CheckedChat
from .client import SteeringClient
from .detect import detect_objects
from .download import Downloader
from .guard import guard
from .media import Connector
from .metrics import declare
from .playground import add_playground
from .route import DETECT_PATH, PTIRoute
from .schema import add_to_schema

logger = init_logger("vllm.vllm_pti.server")

GRACE_SECONDS = 2


@asynccontextmanager
async def bounded_shutdown(app: FastAPI) -> AsyncIterator[None]:
    """At SIGTERM vLLM stops the engine, and would then wait for its open requests for ever."""
    draining = app.state.engine_client.vllm_config.shutdown_timeout
    app.state.server.config.timeout_graceful_shutdown = draining + GRACE_SECONDS
    yield


async def list_vectors(request: Request) -> dict[str, Any]:
    """The vectors files that this server has loaded."""
    catalog = request.app.state.pti_catalog
    return {
        "object": "list",
        "data": [
            {"name": name, "default": name == catalog.default, **vectors.describe()}
            for name, vectors in catalog.files.items()
        ],
        "steers_by_default": request.app.state.pti_settings.default,
        "has_detector": catalog.detector is not None,
        "max_strength": MAX_STRENGTH,
    }


class PTIPlugin:
    name = PLUGIN
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        """A plugin's route replaces the stock one with its path and method."""
        for route in list(app.routes):
            if isinstance(route, APIRoute) and "POST" in route.methods:
                app.router.add_api_route(
                    route.path,
                    route.endpoint,
                    methods=["POST"],
                    dependencies=route.dependencies,
                    responses=route.responses,
                    response_model=route.response_model,
                    response_class=route.response_class,
                    status_code=route.status_code,
                    include_in_schema=route.include_in_schema,
                    openapi_extra=route.openapi_extra,
                    route_class_override=PTIRoute,
                )
        app.add_api_route("/v1/pti/vectors", list_vectors)
        app.router.add_api_route(
            DETECT_PATH,
            detect_objects,
            methods=["POST"],
            dependencies=[Depends(validate_json_request)],
            route_class_override=PTIRoute,
        )
        app.include_router(APIRouter(lifespan=bounded_shutdown))
        add_playground(app)
        add_to_schema(app)
        settings = app.state.pti_settings = startup.read_settings(app.state.args.additional_config)
        guard(app, settings.max_request_bytes)
        MEDIA_CONNECTOR_REGISTRY.register("http")(Connector)

    async def init_state(
        self, engine_client: EngineClient | None, state: State, args: Namespace
    ) -> None:
        if engine_client is None:
            raise PTIError("The `pti` plugin needs a server that has an engine.")
        config = engine_client.vllm_config
        catalog = state.pti_catalog = startup.start(config)
        state.pti_downloader = Downloader(config.model_config.allowed_media_domains or [])
        declare(catalog.files)
        client = SteeringClient.adopt(engine_client)
        if state.openai_serving_chat:
            CheckedChat.adopt(state.openai_serving_chat, client, catalog.detector)
        logger.info("Steering vectors: %s", ", ".join(catalog.files))
