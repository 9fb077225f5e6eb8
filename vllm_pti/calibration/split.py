"""Keeps a part of the images away from the fit, to judge it by."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable

from vllm_pti.coco import Sample
from vllm_pti.errors import PTIError

MIN_IMAGES = 8
HELD_BACK = 0.25


def hold_back(samples: Iterable[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    """The samples held back, and those to fit on."""
    copies = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.picture.id):
        copies[sample.origin].append(sample)
    photos = list(copies.values())
    if len(photos) < MIN_IMAGES:
        raise PTIError(f"Calibration needs {MIN_IMAGES} annotated images, and has {len(photos)}.")
    random.Random(seed).shuffle(photos)
    split = math.ceil(HELD_BACK * len(photos))
    held, fitting = photos[:split], photos[split:]
    return [s for photo in held for s in photo], [s for photo in fitting for s in photo]
