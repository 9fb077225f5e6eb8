"""Converts the .pt files that the PTI authors' code writes."""

import hashlib
import pickle
from pathlib import Path

import numpy as np
import torch

from vllm_pti.errors import PTIError
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors, model_name, unit_heads

PAPER_STRENGTHS = {
    "llava-1.5-7b-hf": Strengths.both(0.1, 0.6),
    "llava-v1.5-7b": Strengths.both(0.1, 0.6),
    "qwen-vl-chat": Strengths.both(0.2, 0.4),
    "deepseek-vl-7b-chat": Strengths.both(0.1, 0.2),
}


def read_released(path: Path) -> np.ndarray:
    """[2, layers, kv_heads, head_dim], keys then values. No code in the file is run."""
    try:
        content = torch.load(path, weights_only=True, map_location="cpu")
    except pickle.UnpicklingError:
        raise PTIError(f"{path} is not a torch file of plain tensors, so it was not run.") from None
    except Exception as error:  # A damaged archive raises any of a dozen types.
        raise PTIError(f"{path} is truncated, or is not a torch file: {error!r}") from None
    try:
        parts = [{**content}[name] for name in ("keys", "values")]
        stacks = [torch.stack([part[layer] for layer in range(len(part))]) for part in parts]
        directions = torch.stack(stacks).detach().float()
        if directions.ndim != 5 or directions.shape[2] != 1:
            raise TypeError(f"a layer has shape {list(directions.shape[2:])}")
    except (LookupError, TypeError, RuntimeError) as error:
        raise PTIError(
            f'{path} should hold "keys" and "values", each with a [1, kv_heads, head_dim] '
            f"tensor for every layer from 0 ({error!r})."
        ) from None
    if not directions.isfinite().all():
        raise PTIError(f"{path} holds a value that is not finite.")
    return directions[:, :, 0].numpy()


def convert(image_file: Path, text_file: Path, model: str) -> Vectors:
    image, text = read_released(image_file), read_released(text_file)
    if image.shape != text.shape:
        raise PTIError(
            f"{image_file} has shape {list(image.shape[1:])} and {text_file} has "
            f"{list(text.shape[1:])}, so they are not for one model."
        )
    sources = {
        modality: {"file": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        for modality, path in (("image", image_file), ("text", text_file))
    }
    recommended = PAPER_STRENGTHS.get(model_name(model).lower())
    metadata = Metadata(model=model, recommended=recommended, made={"by": "import", **sources})
    return Vectors(unit_heads(np.concatenate([image, text])), metadata)
