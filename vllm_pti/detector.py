"""The calibrated detector: a logistic regression over what is read about one object."""

from math import log, log1p
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, field_serializer

from vllm_pti.errors import PTIError
from vllm_pti.words import normal


class Signals(BaseModel):
    """Each mapping is by layer."""

    position: int  # So many of the answer's tokens come before the word.
    logprob: float
    entropy: float
    image_attention: dict[int, float]
    lens_best: dict[int, float]  # The word's highest log-probability, at any patch.
    lens_attended: dict[int, float]  # The same, at the patches in its evidence.
    asked: float | None = None  # The log-odds of no, against yes.
    # The middle layer's hidden state at the word's last token: in the text, and in the question.
    states: list[list[float]] | None = None


class Layers(BaseModel):
    attention_layers: Annotated[list[NonNegativeInt], Field(min_length=1)]
    lens_layers: Annotated[list[NonNegativeInt], Field(min_length=1)]

    def features(self, signals: Signals) -> list[np.ndarray]:
        """In groups, which a fit holds back alike."""
        groups: list[Any] = [
            [signals.asked],
            [signals.logprob, signals.entropy],
            [log1p(signals.position)],
            [log(signals.image_attention[layer] + 1e-3) for layer in self.attention_layers],
            [signals.lens_best[layer] for layer in self.lens_layers],
            *(signals.states or ()),
        ]
        return [np.array(group, float) for group in groups]


class Detector(Layers):
    weights: list[FiniteFloat]
    bias: FiniteFloat
    words: frozenset[str] = frozenset()  # For the classes that it was fitted on.
    measured: dict[str, Any] = {}

    @field_serializer("words")
    def in_order(self, words: frozenset[str]) -> list[str]:
        return sorted(words)

    def knows(self, name: str) -> bool:
        words = normal(name).split()
        return not self.words.isdisjoint([" ".join(words), words[-1]])

    def chance(self, signals: Signals) -> float:
        """That the object is not in the image."""
        features = np.concatenate(self.features(signals))
        if len(features) != len(self.weights):
            raise PTIError("sadt: the detector was calibrated for another model", "sadt")
        return float(np.exp(-np.logaddexp(0, -(features @ self.weights + self.bias))))
