"""A request's `sadt` field."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from vllm_pti.errors import PTIError, parse

MAX_OBJECTS = 128  # Distinct ones, in one text.
MAX_LISTED = 2000
MAX_ROUNDS = 8
# Those of a chat that the detect route takes too.
CHAT_FIELDS = {"model", "mm_processor_kwargs", "chat_template_kwargs"}
CHAT_FIELDS |= {"media_io_kwargs", "cache_salt", "priority", "pti"}

Method = Literal["calibrated", "ask", "llcc"]
Share = Annotated[float, Field(strict=True, ge=0, le=1)]
Name = Annotated[str, Field(strict=True, max_length=80, pattern=r"[^\W_]")]
Layer = Annotated[int, Field(strict=True, ge=0)]


class Check(BaseModel):
    model_config = ConfigDict(extra="forbid")

    mode: Literal["detect"] = "detect"
    method: Method = "calibrated"
    objects: Annotated[list[Name], Field(min_length=1, max_length=MAX_LISTED)] | None = None
    threshold: Share | None = None
    top_k: Annotated[int, Field(strict=True, ge=1, le=32)] = 3
    signals: StrictBool = False
    lens_layers: list[Layer] | None = None
    states: StrictBool = False
    # The paper's.
    attention_threshold: Share = 0.15
    similarity: Share = 0.8

    def refuse(self, options: set[str], owner: str) -> None:
        if given := sorted(options & self.model_fields_set):
            raise ValueError(f"{owner} has no {given[0]}")

    @model_validator(mode="after")
    def refuse_idle_options(self) -> Check:
        idle = {"threshold"} if self.method == "llcc" else {"attention_threshold", "similarity"}
        self.refuse(idle, f"the method {self.method}")
        if not self.signals:
            self.refuse({"lens_layers", "states"}, "a check without signals")
        return self


class Repair(Check):
    mode: Literal["mitigate"] = "mitigate"  # type: ignore[assignment]
    strategy: Literal["rewrite", "rewind", "paper"] = "rewrite"
    rounds: Annotated[int, Field(strict=True, ge=0, le=MAX_ROUNDS)] = 2
    # The paper's.
    mask: Literal["mean", "black"] = "mean"
    alpha: Share = 0.0

    @model_validator(mode="after")
    def refuse_other_strategies_options(self) -> Repair:
        idle = {"rounds"} if self.strategy == "paper" else {"mask", "alpha"}
        self.refuse(idle, f"the strategy {self.strategy}")
        return self


def read_field(value: Any) -> Check | None:
    if value is None or value is False:
        return None
    options = {"mode": value} if isinstance(value, str) else value
    mode = options.get("mode", "detect") if isinstance(options, dict) else None
    if mode not in ("detect", "mitigate"):
        raise PTIError(
            'sadt: Input should be "detect", "mitigate", an object with such a mode, false or null',
            "sadt",
        )
    return parse(Check if mode == "detect" else Repair, options, "sadt")
