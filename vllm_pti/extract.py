"""Extracts the paper's directions from the KV cache of a model run by transformers."""

import random
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from vllm_pti.coco import Dataset, Sample
from vllm_pti.contrasts import PROMPT, Contrast, caption_contrast, object_contrast, random_contrast
from vllm_pti.errors import PTIError
from vllm_pti.local_model import LocalModel
from vllm_pti.vectors import Metadata, Vectors, unit_heads
from vllm_pti.words import ObjectWords


@torch.inference_mode()
def cached_rows(local: LocalModel, image: Image.Image, text: str) -> np.ndarray:
    """[2, 2, layers, kv_heads, head_dim]: (the image rows' mean, the last row) × (K, V)."""
    inputs = local.encode(image, text)
    rows = local.prefill(inputs).float()
    means = rows[..., local.image_rows(inputs), :].mean(-2)
    return torch.stack([means, rows[..., -1, :]]).cpu().numpy()


def difference(local: LocalModel, contrast: Contrast) -> np.ndarray:
    local.features.clear()
    return cached_rows(local, *contrast.positive) - cached_rows(local, *contrast.negative)


def aggregate(differences: np.ndarray, with_component: bool) -> np.ndarray:
    """[pairs, 2, layers, kv_heads, head_dim] to one unit direction a head.

    The mean of the differences, and optionally their first principal component over a layer's
    heads, signed so that the pair with the largest score is positive.
    """
    # [2, layers, pairs, kv_heads · head_dim]
    flat = np.moveaxis(differences.reshape(*differences.shape[:3], -1), 0, 2).astype(np.float64)
    direction = flat.mean(2)
    if with_component:
        scores, spread, components = np.linalg.svd(
            flat - direction[:, :, None], full_matrices=False
        )
        first = scores[..., 0]
        largest = np.take_along_axis(first, np.abs(first).argmax(-1)[..., None], -1)
        # Differences that do not vary have no component.
        direction = direction + np.sign(largest) * (spread[..., :1] > 0) * components[:, :, 0]
    return unit_heads(direction.reshape(differences.shape[1:]))


def choose(
    dataset: Dataset, words: ObjectWords, pairs: int, need_masks: bool, rng: random.Random
) -> tuple[list[Sample], list[Sample]]:
    """The samples for the image and for the text contrast, each checked to be readable."""
    samples = sorted(dataset.samples, key=lambda sample: sample.picture.id)
    rng.shuffle(samples)
    for_image = [sample for sample in samples if sample.annotations or not need_masks][:pairs]
    if not for_image:
        raise PTIError("The folder has no image with an annotated object.")
    for_text: list[Sample] = []
    for sample in samples:
        if len(for_text) < pairs and words.find(" ".join(sample.captions)):
            for_text.append(sample)
    for sample in for_image + for_text:
        sample.image()
    for sample in for_image if need_masks else []:
        sample.mask()
    return for_image, for_text


def extract(
    load_model: Callable[[], LocalModel],
    dataset: Dataset,
    words: ObjectWords,
    *,
    pairs: int = 100,
    with_component: bool = True,
    mask_ratio: float | None = None,
    seed: int = 0,
) -> Vectors:
    """With `mask_ratio`, each image is contrasted with a randomly masked copy of itself."""
    rng = random.Random(seed)
    for_image, for_text = choose(dataset, words, pairs, mask_ratio is None, rng)
    local = load_model()

    image_contrasts = (
        object_contrast(sample) if mask_ratio is None else random_contrast(sample, mask_ratio, rng)
        for sample in tqdm(for_image, "Image pairs")
    )
    differences = [difference(local, contrast)[0] for contrast in image_contrasts]
    image = aggregate(np.stack(differences), with_component)
    text = np.zeros_like(image)
    if for_text:
        text_contrasts = (
            caption_contrast(sample, words) for sample in tqdm(for_text, "Text pairs")
        )
        differences = [difference(local, contrast)[1] for contrast in text_contrasts]
        text = aggregate(np.stack(differences), with_component)
        # The first layer's value depends on its token alone, so any difference is rounding.
        text[1, 0] = 0

    made = {
        "by": "extract",
        "contrast": "objects" if mask_ratio is None else f"random mask of {mask_ratio}",
        "aggregate": "mean+component" if with_component else "mean",
        "image_pairs": len(for_image),
        "text_pairs": len(for_text),
        "prompt": PROMPT,
        "dtype": str(local.model.dtype).removeprefix("torch."),
        "seed": seed,
    }
    metadata = Metadata(model=local.name, preprocessing=local.preprocessing, made=made)
    return Vectors(np.concatenate([image, text]), metadata)
