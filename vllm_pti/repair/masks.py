"""Paints over patches."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from vllm_pti.sadt.report import Patch


def masked(images: Sequence[Image.Image], patches: Sequence[Patch], mask: str) -> list[Image.Image]:
    """Upright copies without EXIF, in which vLLM would find an id and take one for its original."""
    arrays = [np.array(ImageOps.exif_transpose(image).convert("RGB")) for image in images]
    colours = [array.mean((0, 1)).round() * (mask == "mean") for array in arrays]
    for patch in patches:
        height, width, _ = (array := arrays[patch.image]).shape
        left, top, right, bottom = np.multiply(patch.box, [width, height] * 2).round().astype(int)
        array[top:bottom, left:right] = colours[patch.image]
    return [Image.fromarray(array) for array in arrays]
