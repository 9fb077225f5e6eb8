"""An OpenAI-compatible server."""

from typing import Any

import openai
from pydantic import BaseModel

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.journal import Reply


class Identity(BaseModel):
    """What decides a server's answers, as far as it will say."""

    model: str
    # Each loaded file's digest and recommended strengths. None if the server is not vllm-pti.
    vectors: dict[str, Any] | None = None
    detectors: list[str] = []  # Their digests.


class Endpoint:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`url` ends in /v1, which a bare host is given."""
        self.url, self.model = url.rstrip("/"), model
        if self.url.count("/") <= 2:
            self.url += "/v1"
        # The client would otherwise send OPENAI_API_KEY to whatever server this is.
        self.client = openai.OpenAI(base_url=self.url, api_key=api_key or "none", timeout=3600)

    def identify(self) -> Identity:
        try:
            self.model = self.model or self.client.models.list().data[0].id
            try:
                files = self.client.get("/pti/vectors", cast_to=dict[str, Any])["data"]
            except openai.NotFoundError:
                return Identity(model=self.model)
        except openai.APIError as error:
            raise PTIError(f"{self.url} does not answer as an OpenAI server: {error}") from None
        keys = ("digest", "default", "recommended")
        vectors = {file["name"]: {key: file[key] for key in keys} for file in files}
        detectors = [file["detector"]["digest"] for file in files if file.get("detector")]
        return Identity(model=self.model, vectors=vectors, detectors=detectors)

    def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            return self.client.post(path, body=body, cast_to=dict[str, Any])
        except openai.APIError as error:
            raise PTIError(f"{self.url} failed: {error}") from None

    def chat(self, body: dict[str, Any]) -> Reply:
        """The first choice."""
        response = self.post("/chat/completions", body)
        choice = response["choices"][0]
        if (ending := choice.get("finish_reason")) in ("abort", "error"):
            raise PTIError(f"{self.url} ended an answer with {ending!r}.")
        text, pti = choice["message"]["content"] or "", response.get("pti")
        return Reply(text=text, finish_reason=ending, pti=pti, sadt=choice.get("sadt"))

    def detect(self, body: dict[str, Any]) -> Reply:
        report: Any = self.post("/sadt/detect", body)
        return Reply(text=body["text"], finish_reason=None, pti=report.get("pti"), sadt=report)
