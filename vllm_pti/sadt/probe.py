"""What the engine is asked to read during a forced answer, and what it gives back."""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from safetensors.numpy import load, save

PROBE_KEY = "vllm_pti_probe"  # In `SamplingParams.extra_args`.
COLLECT = "pti_reading"  # The worker's method, which takes a probe's id.


class Probe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str
    answer_length: NonNegativeInt  # So many of the request's last tokens are the answer's.
    # For each object: its first token, and how many of the answer's tokens come before that.
    objects: list[tuple[NonNegativeInt, NonNegativeInt]]
    attention_layers: list[NonNegativeInt]
    # The lens reads what a layer receives. One past the last layer is the model's output.
    lens_layers: list[NonNegativeInt]
    lens_norm: bool  # Whether the model's final norm comes before the LM head.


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

    def dump(self) -> bytes:
        return save(self._asdict())

    @classmethod
    def load(cls, data: bytes) -> "Reading":
        return cls(**load(data))
