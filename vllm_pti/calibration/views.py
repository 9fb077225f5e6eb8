"""Crops and flips of an annotated image, each with the objects that it still shows."""

import io
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import ImageOps

from vllm_pti.coco import Sample
from vllm_pti.files import write_atomically
from vllm_pti.words import ObjectWords

CROPS = 2
SHOWN = 0.3  # The share of an object that a crop must keep for it to count as there.

type Box = tuple[int, int, int, int]


class View(NamedTuple):
    image: Path
    present: frozenset[str]
    unsure: frozenset[str] = frozenset()  # Neither rewarded nor penalised.
    origin: str = ""  # The same for all views of one photograph.


def whole(sample: Sample, words: ObjectWords) -> View:
    return View(sample.path, frozenset(words.present(sample)), origin=sample.origin)


def crops(
    samples: Sequence[Sample], words: ObjectWords, folder: Path, rng: random.Random
) -> list[View]:
    """An object that is cropped away is then a likely guess that is false: the hardest kind."""
    folder.mkdir(exist_ok=True)
    views = []
    for number, sample in enumerate(sample for sample in samples for _ in range(CROPS)):
        box, flipped = random_box(sample, rng), rng.random() < 0.5
        if not (path := folder / f"{number}.jpg").exists():
            image, jpeg = sample.image().crop(box), io.BytesIO()
            (ImageOps.mirror(image) if flipped else image).save(jpeg, "JPEG", quality=95)
            write_atomically(path, jpeg.getvalue())
        views.append(View(path, *objects_in(box, sample, words), sample.origin))
    return views


def random_box(sample: Sample, rng: random.Random) -> Box:
    width, height = sample.picture.width, sample.picture.height
    across, down = (max(1, round(side * rng.uniform(0.5, 0.85))) for side in (width, height))
    left, top = rng.randint(0, width - across), rng.randint(0, height - down)
    return left, top, left + across, top + down


def objects_in(
    box: Box, sample: Sample, words: ObjectWords
) -> tuple[frozenset[str], frozenset[str]]:
    """The classes that are surely there, and those that may be."""
    left, top, right, bottom = box
    # Where the objects lie that only a caption names is not known.
    present: set[str] = set()
    touched = words.present(sample) - sample.categories
    for category, mask in sample.objects():
        if inside := mask[top:bottom, left:right].sum():
            (present if inside >= SHOWN * mask.sum() else touched).add(category)
    return frozenset(present), frozenset(touched - present)
