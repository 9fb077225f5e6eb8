"""What a check says about a text."""

from typing import Any, Literal

from pydantic import BaseModel

from vllm_pti.detector import Signals


class Patch(BaseModel):
    image: int
    box: list[float]  # Left, top, right and bottom, as fractions of the upright original.
    attention: float
    lens: list[str]


class Verdict(BaseModel):
    score: float | None
    hallucinated: bool
    evidence: list[Patch]
    signals: Signals | None = None


class Found(Verdict):
    text: str
    start: int
    end: int
    name: str
    path: str | None = None
    # In the original of a repaired answer.
    fate: Literal["kept", "removed"] | None = None
    cause: Literal["visual_uncertainty", "contextual_prior"] | None = None


class Original(BaseModel):
    text: str
    objects: list[Found]


class Report(BaseModel):
    method: str
    checked: bool
    objects: list[Found]
    reason: str | None = None  # Why not all of the text was checked.
    strategy: str | None = None
    original: Original | None = None  # Where a repair was tried.

    @classmethod
    def unchecked(cls, method: str, error: Exception) -> Report:
        return cls(
            method=method, checked=False, objects=[], reason=str(error).removeprefix("sadt: ")
        )

    @property
    def doubted(self) -> list[Found]:
        return [found for found in self.objects if found.hallucinated]

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)
