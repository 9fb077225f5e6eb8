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
        return Identity(model=self.model, vectors=vectors)

    def chat(self, body: dict[str, Any]) -> Reply:
        """The first choice."""
        try:
            response = self.client.post("/chat/completions", body=body, cast_to=dict[str, Any])
        except openai.APIError as error:
            raise PTIError(f"{self.url} failed: {error}") from None
        choice = response["choices"][0]
        if choice.get("finish_reason") in ("abort", "error"):
            raise PTIError(f"{self.url} ended an answer with {choice['finish_reason']!r}.")
        text = choice["message"]["content"] or ""
        return Reply(text=text, finish_reason=choice.get("finish_reason"), pti=response.get("pti"))
