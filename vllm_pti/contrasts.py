"""The pairs of inputs whose differences give the paper's directions."""

import math
import random
import re
from typing import NamedTuple

import numpy as np
from PIL import Image

from vllm_pti.coco import Sample
from vllm_pti.words import ObjectWords

PROMPT = "Please help me describe this image in detail."
GRID = 24  # A random mask is drawn on LLaVA-1.5's grid of patches.


class Contrast(NamedTuple):
    """The direction leads from the negative to the positive."""

    positive: tuple[Image.Image, str]
    negative: tuple[Image.Image, str]


def keep(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Black outside `mask`."""
    return Image.fromarray(np.asarray(image) * mask[..., None])


def object_contrast(sample: Sample) -> Contrast:
    """The objects alone, against the background alone."""
    image, mask = sample.image(), sample.mask()
    return Contrast((keep(image, mask), PROMPT), (keep(image, ~mask), PROMPT))


def random_contrast(sample: Sample, ratio: float, rng: random.Random) -> Contrast:
    """The picture, against the picture with a share of its patches blacked out."""
    image = sample.image()
    visible = np.ones(GRID * GRID, dtype=bool)
    visible[rng.sample(range(visible.size), math.ceil(ratio * visible.size))] = False
    mask = Image.fromarray(visible.reshape(GRID, GRID)).resize(image.size, Image.Resampling.NEAREST)
    return Contrast((image, PROMPT), (keep(image, np.asarray(mask)), PROMPT))


def caption_contrast(sample: Sample, words: ObjectWords) -> Contrast:
    """The captions' object words, against the captions without them."""
    image, text = sample.image(), " ".join(sample.captions)
    mentions = words.find(text)
    objects = dict.fromkeys(text[start:end].lower() for _, start, end in mentions)
    for _, start, end in reversed(mentions):
        text = text[:start] + text[end:]
    rest = re.sub(r" (?=[.,])", "", " ".join(text.split()))
    return Contrast((image, f"{', '.join(objects)}."), (image, rest))
