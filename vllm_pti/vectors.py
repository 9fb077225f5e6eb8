"""The vectors file: one model's directions, with how they were made and how hard to use them."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from vllm_pti.detector import Detector
from vllm_pti.errors import PTIError, parse
from vllm_pti.files import write_atomically
from vllm_pti.strengths import Strengths

FORMAT_VERSION = "1"
TENSORS = ("image.key", "image.value", "text.key", "text.value")
MAX_LENGTH = 1000  # Far above any useful gain, and far below what overflows the formula.


class Metadata(BaseModel):
    model: str
    preprocessing: dict[str, Any] = {}
    recommended: Strengths | None = None
    made: dict[str, Any] = {}
    measured: dict[str, Any] = {}
    detector: Detector | None = None


@dataclass(frozen=True)
class Vectors:
    directions: np.ndarray  # float32 [len(TENSORS), layers, kv_heads, head_dim]
    metadata: Metadata

    @property
    def shape(self) -> tuple[int, ...]:
        return self.directions.shape[1:]

    def scaled(self, strengths: Strengths) -> np.ndarray:
        """Directions that do at λ = 1 what these do at `strengths`, if none is negative."""
        return np.array(strengths.values(), np.float32).reshape(4, 1, 1, 1) * self.directions

    def describe(self) -> dict[str, Any]:
        shape = dict(zip(("layers", "kv_heads", "head_dim"), self.shape, strict=True))
        digest = hashlib.sha256(self.directions.tobytes()).hexdigest()
        described: dict[str, Any] = self.metadata.model_dump() | {"shape": shape, "digest": digest}
        if detector := described["detector"]:
            numbers = np.array([*detector.pop("weights"), detector.pop("bias")])
            detector["words"] = len(detector["words"])
            detector["digest"] = hashlib.sha256(numbers.tobytes()).hexdigest()
        return described

    def save(self, path: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "metadata": self.metadata.model_dump_json()}
        tensors = np.ascontiguousarray(self.directions, dtype=np.float32)
        write_atomically(path, save(dict(zip(TENSORS, tensors, strict=True)), header))

    @classmethod
    def load(cls, path: Path) -> Vectors:
        if not path.is_file():
            raise PTIError(f"Vectors file {path} does not exist, or is not a file.")
        try:
            with safe_open(path, "np") as file:
                metadata = read_metadata(file.metadata() or {})
                vectors = cls(read_directions(file), metadata)
            if (detector := metadata.detector) and (
                max(detector.attention_layers) >= vectors.shape[0]
                or max(detector.lens_layers) > vectors.shape[0]
            ):
                raise ValueError("its detector reads a layer that the model does not have")
            return vectors
        except SafetensorError as error:
            raise PTIError(
                f"Vectors file {path} is truncated, or is not a safetensors file ({error}). "
                "`vllm-pti import` converts the PTI authors' .pt files."
            ) from None
        except (OSError, ValueError) as error:
            raise PTIError(f"Vectors file {path} cannot be used: {error}") from None


def read_metadata(header: dict[str, str]) -> Metadata:
    if not {"format_version", "metadata"} <= header.keys():
        raise ValueError("it has no format version or no metadata, so vllm-pti did not write it")
    if header["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"its format version is {header['format_version']}, "
            f"and this release of vllm-pti reads {FORMAT_VERSION}"
        )
    return parse(Metadata, json.loads(header["metadata"]), "metadata")


def read_directions(file: Any) -> np.ndarray:
    if missing := sorted(set(TENSORS) - set(file.keys())):
        raise ValueError(f"it lacks the tensor {missing[0]}")
    first = file.get_slice(TENSORS[0]).get_shape()
    for name in TENSORS:
        dtype, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
        if dtype != "F32" or len(shape) != 3 or shape != first:
            raise ValueError(
                f"{name} is {dtype} {shape}, but all four tensors must be float32, "
                "with one shape [layers, kv_heads, head_dim]"
            )
    directions = np.stack([file.get_tensor(name) for name in TENSORS])
    if not np.isfinite(directions).all():
        raise ValueError("it holds a value that is not finite")
    if np.linalg.norm(directions.astype(np.float64), axis=-1).max(initial=0) > MAX_LENGTH:
        raise ValueError(f"it holds a direction longer than {MAX_LENGTH}")
    return directions


def unit_heads(directions: np.ndarray) -> np.ndarray:
    """Scales each head's direction to length one. A zero head stays zero."""
    lengths = np.linalg.norm(directions, axis=-1, keepdims=True)
    return (directions / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def model_name(model: str) -> str:
    """A model's name without its owner, from a hub id, a folder or a path in the hub's cache."""
    cached = re.search(r"models--[^/]*--([^/]+)/snapshots/", model)
    return cached[1] if cached else Path(model).absolute().name
