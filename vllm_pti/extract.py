"""Extracts the paper's directions from the KV cache of a model run by transformers."""

import random
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache

from vllm_pti.coco import Dataset, Sample
from vllm_pti.contrasts import PROMPT, Contrast, caption_contrast, object_contrast, random_contrast
from vllm_pti.errors import PTIError
from vllm_pti.vectors import Metadata, Vectors, unit_heads
from vllm_pti.words import ObjectWords


class CacheReader:
    def __init__(self, model: str, preprocessing: dict[str, Any], dtype: str) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(model)
            self.model: Any = AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        except (OSError, ValueError, ImportError) as error:
            raise PTIError(f"{model} does not load as a vision-language model: {error}") from None
        known = self.processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(preprocessing.keys() - known):
            raise PTIError(f"--mm-processor-kwargs: {model} has no setting {unknown[0]!r}.")
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.preprocessing = preprocessing

    @torch.inference_mode()
    def rows(self, image: Image.Image, text: str) -> np.ndarray:
        """[2, 2, layers, kv_heads, head_dim]: (the image rows' mean, the last row) × (K, V)."""
        content = [{"type": "image"}, {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        # As in vLLM's chat route, the template alone decides on special tokens.
        inputs = self.processor(
            text=[prompt],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
            **self.preprocessing,
        ).to(self.model.device, self.model.dtype)
        cache: Any = DynamicCache()
        self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)

        is_image = inputs["input_ids"][0] == self.model.config.image_token_id
        layers = []
        for layer in cache.layers:
            kv = torch.cat([layer.keys, layer.values]).float()  # [2, kv_heads, tokens, head_dim]
            layers.append(torch.stack([kv[:, :, is_image].mean(2), kv[:, :, -1]]))
        return torch.stack(layers, dim=2).cpu().numpy()

    def difference(self, contrast: Contrast) -> np.ndarray:
        return self.rows(*contrast.positive) - self.rows(*contrast.negative)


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
    model: str,
    dataset: Dataset,
    *,
    pairs: int,
    with_component: bool,
    mask_ratio: float | None,
    preprocessing: dict[str, Any],
    dtype: str,
    seed: int,
) -> Vectors:
    """With `mask_ratio`, each image is contrasted with a randomly masked copy of itself."""
    rng = random.Random(seed)
    words = ObjectWords(dataset.categories)
    for_image, for_text = choose(dataset, words, pairs, mask_ratio is None, rng)
    reader = CacheReader(model, preprocessing, dtype)

    image_contrasts = (
        object_contrast(sample) if mask_ratio is None else random_contrast(sample, mask_ratio, rng)
        for sample in tqdm(for_image, "Image pairs")
    )
    differences = [reader.difference(contrast)[0] for contrast in image_contrasts]
    image = aggregate(np.stack(differences), with_component)
    text = np.zeros_like(image)
    if for_text:
        text_contrasts = (
            caption_contrast(sample, words) for sample in tqdm(for_text, "Text pairs")
        )
        differences = [reader.difference(contrast)[1] for contrast in text_contrasts]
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
        "dtype": str(reader.model.dtype).removeprefix("torch."),
        "seed": seed,
    }
    metadata = Metadata(model=model, preprocessing=preprocessing, made=made)
    return Vectors(np.concatenate([image, text]), metadata)
