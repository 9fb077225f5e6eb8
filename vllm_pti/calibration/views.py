"""Crops and flips of an annotated image, each with the objects that it still shows."""

import random
from dataclasses import dataclass

from PIL import Image, ImageOps

from vllm_pti.coco import Sample
from vllm_pti.words import ObjectWords

SHOWN = 0.3  # The share of an object that a crop must keep for it to count as there.


@dataclass(frozen=True)
class View:
    sample: Sample
    box: tuple[int, int, int, int]
    flipped: bool
    present: frozenset[str]
    unsure: frozenset[str]  # Neither rewarded nor penalised.

    def image(self) -> Image.Image:
        image = self.sample.image().crop(self.box)
        return ImageOps.mirror(image) if self.flipped else image


def whole(sample: Sample, words: ObjectWords) -> View:
    box = (0, 0, sample.picture.width, sample.picture.height)
    return View(sample, box, False, frozenset(words.present(sample)), frozenset())


def crop(sample: Sample, words: ObjectWords, rng: random.Random) -> View:
    """An object that is cropped away is then a likely guess that is false: the hardest kind."""
    width, height = sample.picture.width, sample.picture.height
    across, down = (max(1, round(side * rng.uniform(0.5, 0.85))) for side in (width, height))
    left, top = rng.randint(0, width - across), rng.randint(0, height - down)
    # Where the objects lie that only a caption names is not known.
    present: set[str] = set()
    touched = words.present(sample) - sample.categories
    for category, mask in sample.objects():
        inside = mask[top : top + down, left : left + across].sum()
        if inside:
            (present if inside >= SHOWN * mask.sum() else touched).add(category)
    box = (left, top, left + across, top + down)
    return View(sample, box, rng.random() < 0.5, frozenset(present), frozenset(touched - present))
