"""Chooses among settings by what they did on the images that were held back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm_pti.strengths import Strengths

Figures = Mapping[str, float]

GUARDS = {
    "recall fell": lambda steered, plain: steered["recall"] < plain["recall"],
    "length changed by over 10%": lambda steered, plain: (
        abs(steered["words"] - plain["words"]) > 0.1 * plain["words"]
    ),
    "repetition rose by over 2 points": lambda steered, plain: (
        steered["repeated 4-grams"] > plain["repeated 4-grams"] + 2
    ),
    "POPE accuracy fell by over 1 point": lambda steered, plain: (
        steered.get("POPE accuracy", 0) < plain.get("POPE accuracy", 0) - 1
    ),
    "it invented no fewer objects": lambda steered, plain: (
        not all(steered[name] < plain[name] for name in ("CHAIRi", "CHAIRi, distinct"))
    ),
}


class Candidate(NamedTuple):
    vectors: str
    strengths: Strengths

    @property
    def name(self) -> str:
        return f"{self.vectors} at {self.strengths.lambda_k_img}, {self.strengths.lambda_v_img}"

    @property
    def pti(self) -> dict[str, Any]:
        return dict(self.strengths, vectors=self.vectors)


def objections(steered: Figures, plain: Figures) -> list[str]:
    return [objection for objection, applies in GUARDS.items() if applies(steered, plain)]


def best(settings: Mapping[str, Figures], plain: Figures) -> str | None:
    """Distinct objects decide, since a true one that is said again and again lowers CHAIRi."""
    allowed = [name for name, figures in settings.items() if not objections(figures, plain)]
    return min(allowed, key=lambda name: settings[name]["CHAIRi, distinct"], default=None)
