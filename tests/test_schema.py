"""The OpenAPI schema, and requests that schemathesis draws from it."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import ValidationError, validate
from photos import ask
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from servers import API_KEY

CHAT, DETECT = "/v1/chat/completions", "/v1/sadt/detect"
EXAMPLES = int(os.environ.get("SCHEMA_EXAMPLES", "25"))
FUZZ = settings(
    max_examples=EXAMPLES,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def document(default_server):
    return default_server.http.get("/openapi.json").json()


def schema_of(document, message):
    return message["content"]["application/json"]["schema"] | {"components": document["components"]}


def test_it_describes_real_requests_and_responses(default_server, document):
    assert "get" in document["paths"]["/v1/pti/vectors"]
    bodies = {
        CHAT: {"max_tokens": 20, "sadt": {"mode": "mitigate", "threshold": 0.0, "rounds": 0}},
        DETECT: {"text": "A cat.", "signals": True},
    }
    for path, body in bodies.items():
        body, route = (
            body | {"messages": ask(), "pti": {"scale": 1}},
            document["paths"][path]["post"],
        )
        validate(body, asked := schema_of(document, route["requestBody"]))
        response = default_server.http.post(path, json=body).json()
        validate(response, answered := schema_of(document, route["responses"]["200"]))
        for message, schema in ((body, asked), (response, answered)):
            with pytest.raises(ValidationError):
                validate(message | {"pti": {"lambda_k": "much"}}, schema)
    for name in ("BatchChatCompletionRequest", "ResponsesRequest", "AnthropicMessagesRequest"):
        assert "pti" in document["components"]["schemas"][name]["properties"]


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", [CHAT, DETECT])
def test_no_drawn_request_gets_a_5xx(default_server, document, path, mode):
    """Random messages hold no image, and would never reach the plugin, so real ones stand in."""
    schemas = document["components"]["schemas"]
    if path == CHAT:
        fields = schemas["ChatCompletionRequest"]["properties"]
        ours = {name: fields[name] for name in ("pti", "sadt")}
        schemas["ChatCompletionRequest"] = {
            "type": "object",
            "properties": ours,
            "required": [*ours],
        }
    else:
        del schemas["PTIDetection"]["properties"]["messages"]
        schemas["PTIDetection"]["required"].remove("messages")
    operation, statuses = schemathesis.openapi.from_dict(document)[path]["POST"], set()

    @FUZZ
    @given(operation.as_strategy(generation_mode=mode), st.booleans())
    def send(case, names_objects):
        if isinstance(case.body, dict):
            case.body = (
                case.body | {"messages": ask()} | ({"max_tokens": 12} if path == CHAT else {})
            )
            if names_objects and isinstance(case.body.get("text"), str):
                case.body["text"] += " A cat and a dog."
        headers = {"Authorization": f"Bearer {API_KEY}"}
        response = case.call(base_url=default_server.url, headers=headers, timeout=120)
        case.validate_response(response, checks=[not_a_server_error])
        statuses.add(response.status_code)

    send()
    assert (200 if mode == GenerationMode.POSITIVE else 400) in statuses
