"""A request's `sadt` field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from vllm_pti.errors import PTIError, parse

MAX_OBJECTS = 128  # Distinct ones, in one text.
MAX_LISTED = 2000

Share = Annotated[float, Field(strict=True, ge=0, le=1)]
Name = Annotated[str, Field(strict=True, max_length=80, pattern=r"[^\W_]")]


class Check(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Literal["detect"] = "detect"
    method: Literal["ask", "llcc"] = "ask"
    objects: Annotated[list[Name], Field(min_length=1, max_length=MAX_LISTED)] | None = None
    threshold: Share = 0.5
    top_k: Annotated[int, Field(strict=True, ge=1, le=32)] = 3
    signals: StrictBool = False
    # The paper's.
    attention_threshold: Share = 0.15
    similarity: Share = 0.8

    @model_validator(mode="after")
    def refuse_idle_options(self) -> "Check":
        idle = {"threshold"} if self.method == "llcc" else {"attention_threshold", "similarity"}
        if given := sorted(idle & self.model_fields_set):
            raise ValueError(f"the method {self.method} has no {given[0]}")
        return self

    @classmethod
    def from_field(cls, value: Any) -> "Check | None":
        if value is None or value is False:
            return None
        if not isinstance(value, str | dict):
            raise PTIError('sadt: Input should be "detect", false, null or an object', "sadt")
        return parse(cls, {"mode": value} if isinstance(value, str) else value, "sadt")
