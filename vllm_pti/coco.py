"""Reads a COCO-format folder: photographs, their objects' masks and, if it has them, captions."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from pydantic import BaseModel, BeforeValidator, FiniteFloat, NonNegativeInt, PositiveInt

from vllm_pti.errors import PTIError
from vllm_pti.files import Folder, read_image, read_json

Id = Annotated[str, BeforeValidator(str)]
# What COCO and CVAT, Roboflow and Label Studio call the file of objects.
USUAL_NAME = re.compile(r"instances.*\.json|.*\.coco\.json|result\.json")


class Picture(BaseModel):
    id: Id
    file_name: str
    width: PositiveInt
    height: PositiveInt


class Category(BaseModel):
    id: Id
    name: str


class RunLengths(BaseModel):
    size: tuple[int, int]
    counts: list[NonNegativeInt] | str


class Annotation(BaseModel):
    image_id: Id
    category_id: Id
    bbox: list[FiniteFloat] | None = None
    segmentation: list[list[FiniteFloat]] | RunLengths | None = None

    def mask(self, height: int, width: int) -> np.ndarray:
        """The object's pixels, from its run lengths, or else its polygons, or else its box."""
        if isinstance(runs := self.segmentation, RunLengths):
            if runs.size != (height, width):
                raise ValueError(f"a mask is {runs.size[1]}x{runs.size[0]}")
            if isinstance(runs.counts, str):
                return rle.decode(runs.model_dump())
            if sum(runs.counts) != height * width:
                raise ValueError("a mask's run lengths do not add up to its size")
            return rle.decode(rle.frPyObjects(runs.model_dump(), height, width))
        polygons = [points for points in runs or [] if len(points) >= 6]
        if not polygons:
            if len(self.bbox or []) != 4:
                raise ValueError("an object has neither a mask nor a box")
            x, y, w, h = self.bbox or []
            polygons = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        return rle.decode(rle.merge(rle.frPyObjects(polygons, height, width)))


class Instances(BaseModel):
    images: list[Picture]
    categories: list[Category]
    annotations: list[Annotation]


class Caption(BaseModel):
    image_id: Id
    caption: str


class Captions(BaseModel):
    annotations: list[Caption]


@dataclass(frozen=True)
class Sample:
    path: Path
    picture: Picture
    annotations: list[tuple[str, Annotation]]  # Each with its category's name.
    captions: list[str]

    @property
    def categories(self) -> set[str]:
        return {category for category, _ in self.annotations}

    def image(self) -> Image.Image:
        image = read_image(self.path)
        if image.size != (self.picture.width, self.picture.height):
            raise PTIError(
                f"Image {self.path} is {image.width}x{image.height} when upright, but was "
                f"annotated at {self.picture.width}x{self.picture.height}. "
                "Was it resized, or rotated by EXIF?"
            )
        return image

    def objects(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each object's category and mask."""
        size = self.picture.height, self.picture.width
        try:
            for category, annotation in self.annotations:
                yield category, annotation.mask(*size)
        except ValueError as error:
            raise PTIError(f"Image {self.path} is {size[1]}x{size[0]}, and {error}.") from None

    def mask(self) -> np.ndarray:
        """Bool [height, width]: true on every annotated object."""
        return reduce(np.maximum, (mask for _, mask in self.objects())).astype(bool)


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    categories: list[str]


def load_coco(path: Path) -> Dataset:
    """`path` is the folder, or one file of objects in a folder that has several."""
    root = path if path.is_dir() else path.parent
    if path.is_file() and root.absolute().name == "annotations":
        root = root.absolute().parent
    folder = Folder(root)

    source = path if path.is_file() else find_instances(folder)
    instances = read_json(Instances, source)
    categories = {category.id: category.name for category in instances.categories}
    annotations: dict[str, list[tuple[str, Annotation]]] = {
        picture.id: [] for picture in instances.images
    }
    if len(annotations) < len(instances.images):
        raise PTIError(f"{source} gives two images the same id.")
    for annotation in instances.annotations:
        if annotation.image_id not in annotations or annotation.category_id not in categories:
            raise PTIError(
                f"{source} has an object of category {annotation.category_id} in image "
                f"{annotation.image_id}, but does not list that category or that image."
            )
        annotations[annotation.image_id].append((categories[annotation.category_id], annotation))

    captions = defaultdict(list)
    name = source.name.replace("instances", "captions", 1)
    beside = source.with_name("captions.json" if name == source.name else name)
    for caption in read_json(Captions, beside).annotations if beside.exists() else []:
        captions[caption.image_id].append(caption.caption.strip())

    samples = [
        Sample(
            folder.find(picture.file_name, source, hint=source.stem.removeprefix("instances_")),
            picture,
            annotations[picture.id],
            captions[picture.id],
        )
        for picture in instances.images
    ]
    claimed: dict[Path, str] = {}
    for sample in samples:
        name = sample.picture.file_name
        if (other := claimed.setdefault(sample.path, name)) != name:
            raise PTIError(f"Image {name} or {other} is missing: only {sample.path} fits both.")
    return Dataset(samples, list(categories.values()))


def find_instances(folder: Folder) -> Path:
    root, files = folder.root, folder.files
    names = [name for name in files if re.fullmatch(r"(?!captions|\.).*\.json", name)]
    names = list(filter(USUAL_NAME.fullmatch, names)) or names
    found = sorted(path for name in names for path in files[name])
    if not found:
        raise PTIError(f"{root} has no COCO annotation file, such as instances.json.")
    if len(found) > 1:
        listed = ", ".join(map(str, found[:5]))
        raise PTIError(f"{root} has several annotation files ({listed}). Give one as --coco.")
    return found[0]
