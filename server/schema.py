"""Puts `pti`, `sadt` and their reports in the OpenAPI schema of vLLM's own routes."""

from functools import cache
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from vllm_pti.options import Options
from vllm_pti.sadt.options import CHAT_FIELDS, Check, Repair
from vllm_pti.sadt.report import Report

from .detect import Detection
from .route import CHAT_PATH, DETECT_PATH, STEERED_PATHS
from .ticket import Steered

JSON, SCHEMAS = "application/json", "#/components/schemas/"


class PluginFields(BaseModel):
    pti: Options | bool | None = Field(
        None, description="Steers the answer. `true` takes the recommended strengths."
    )
    sadt: Literal["detect", "mitigate", False] | Check | Repair | None = Field(
        None, description="Says which objects in the answer to distrust, or repairs it."
    )


class CheckedChoice(BaseModel):
    sadt: Report | None = None


class SteeredChat(BaseModel):
    """A chat completion, of which only the plugin's fields are shown."""

    pti: Steered | None = None
    choices: list[CheckedChoice]


class DetectionReport(Report):
    pti: Steered | None = None


def extend(document: dict[str, Any]) -> dict[str, Any]:
    models = (PluginFields, Detection, SteeredChat, DetectionReport)
    _, ours = models_json_schema(
        [(model, "validation") for model in models], ref_template=SCHEMAS + "PTI{model}"
    )
    schemas = document["components"]["schemas"]
    schemas |= {f"PTI{name}": schema for name, schema in ours["$defs"].items()}
    fields = schemas.pop("PTIPluginFields")["properties"]
    posts = {path: methods.get("post", {}) for path, methods in document["paths"].items()}
    posts[DETECT_PATH]["requestBody"]["content"][JSON]["schema"] = ref("Detection")
    bodies = {
        path: schemas[body["content"][JSON]["schema"]["$ref"].removeprefix(SCHEMAS)]["properties"]
        for path in STEERED_PATHS
        if (body := posts.get(path, {}).get("requestBody"))
    }
    for properties in bodies.values():
        properties["pti"] = fields["pti"]
    (chat := bodies[CHAT_PATH])["sadt"] = fields["sadt"]
    bodies[DETECT_PATH] |= {name: chat[name] for name in sorted({"messages", *CHAT_FIELDS})}
    for path, name in ((CHAT_PATH, "SteeredChat"), (DETECT_PATH, "DetectionReport")):
        posts[path]["responses"]["200"]["content"][JSON] = {"schema": ref(name)}
    return document


def ref(name: str) -> dict[str, str]:
    return {"$ref": f"{SCHEMAS}PTI{name}"}


def add_to_schema(app: FastAPI) -> None:
    """Replacing `openapi` is FastAPI's own way to extend it."""
    stock = app.openapi
    app.openapi = cache(lambda: extend(stock()))  # type: ignore[method-assign]
