"""What the engine is asked to read during a forced answer, and what it gives back."""

import secrets
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from safetensors.numpy import load, save

PROBE_KEY = "vllm_pti_probe"  # In `SamplingParams.extra_args`.
COLLECT = "pti_reading"  # The worker's method, which takes a probe's id.


class Probe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(default_factory=secrets.token_hex)
    answer_length: NonNegativeInt = 0  # So many of the request's last tokens are the answer's.
    # For each object: its first token, and how many of the answer's tokens come before that.
    objects: list[tuple[NonNegativeInt, NonNegativeInt]] = []
    attention_layers: list[NonNegativeInt] = []
    # The lens reads what a layer receives. One past the last layer is the model's output.
    lens_layers: list[NonNegativeInt] = []
    lens_norm: bool = True  # Whether the model's final norm comes before the LM head.
    # Where to read the middle layer's hidden state: how many of the request's tokens follow.
    states: list[NonNegativeInt] = []
    whole_logits_at: NonNegativeInt | None = None  # A patch.


class Reading(NamedTuple):
    """An object is read at the position whose output is its first token.

    A patch is an image token. The patches of all images are numbered together.
    """

    images: np.ndarray  # int [images, 3]: its placeholder's start and stop, and its patches.
    attention: np.ndarray  # [objects, attention layers, patches], the mean over heads.
    lens_tokens: np.ndarray  # int [lens layers, patches]: the likeliest.
    lens_logprobs: np.ndarray  # [objects, lens layers, patches], of the object's first token.
    logprobs: np.ndarray  # [objects], of that token, in the answer.
    entropies: np.ndarray  # [objects], of the choice there.
    states: np.ndarray  # [states, hidden]
    # [2, vocabulary] or empty: of the last lens layer at that patch, and of the last object.
    whole_logits: np.ndarray

    def dump(self) -> bytes:
        return save(self._asdict())

    @classmethod
    def load(cls, data: bytes) -> Reading:
        return cls(**load(data))
