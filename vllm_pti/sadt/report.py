"""What a check says about a text."""

from typing import Any

from pydantic import BaseModel


class Patch(BaseModel):
    image: int
    box: list[float]  # Left, top, right and bottom, as fractions of the upright original.
    attention: float
    lens: list[str]


class Signals(BaseModel):
    """Lists run over all layers."""

    logprob: float
    entropy: float
    image_attention: list[float]
    lens_best: list[float]  # The word's highest log-probability, at any patch.
    lens_attended: list[float]  # The same, at the patches in its evidence.


class Found(BaseModel):
    text: str
    start: int
    end: int
    name: str
    score: float | None
    hallucinated: bool
    evidence: list[Patch]
    path: str | None = None
    signals: Signals | None = None


class Report(BaseModel):
    method: str
    checked: bool
    objects: list[Found]
    reason: str | None = None  # Why not all of the text was checked.

    @classmethod
    def unchecked(cls, method: str, error: Exception) -> "Report":
        return cls(
            method=method, checked=False, objects=[], reason=str(error).removeprefix("sadt: ")
        )

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)
