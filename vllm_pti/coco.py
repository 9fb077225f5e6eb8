"""Reads a COCO-format folder: photographs, their objects' masks and, if it has them, captions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from pycocotools import mask as rle
from pydantic import BaseModel, BeforeValidator, FiniteFloat, NonNegativeInt

from vllm_pti.errors import PTIError
from vllm_pti.files import Folder, read_json
from vllm_pti.images import read_image

Id = Annotated[str, BeforeValidator(str)]
# Label Studio writes null, and CVAT 0, for an image that it did not open.
Side = Annotated[NonNegativeInt, BeforeValidator(lambda side: side or 0)]
# What COCO and CVAT, Roboflow and Label Studio call the file of objects.
USUAL_NAME = re.compile(r"instances.*\.json|.*\.coco\.json|result\.json")


class Picture(BaseModel):
    id: Id
    file_name: str
    width: Side = 0
    height: Side = 0


class Category(BaseModel):
    id: Id
    name: str
    supercategory: str | None = None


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

    def classes(self) -> list[str]:
        """Without an unused parent of the others: Roboflow adds one, named for the project."""
        used = {annotation.category_id for annotation in self.annotations}
        parents = {c.supercategory for c in self.categories if c.supercategory != c.name}
        names = (c.name for c in self.categories if c.id in used or c.name not in parents)
        return list(dict.fromkeys(names))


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

    @property
    def origin(self) -> str:
        """The same for Roboflow's augmented copies of one photograph."""
        return re.sub(r"\.rf\.\w+\.\w+$", "", self.picture.file_name)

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

    def company(self) -> Counter[tuple[str, str]]:
        """How many images show each pair of classes."""
        classes = (sample.categories for sample in self.samples)
        return Counter((one, other) for shown in classes for one in shown for other in shown)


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

    samples: dict[Path, Sample] = {}
    for picture in instances.images:
        name = picture.file_name
        file = folder.find(name, source, hint=source.stem.removeprefix("instances_"))
        if not (picture.width and picture.height):
            picture.width, picture.height = read_image(file).size
        # Label Studio lists an image once for each person who annotated it.
        sample = samples.setdefault(file, Sample(file, picture, [], []))
        if (other := sample.picture.file_name) != name:
            raise PTIError(f"Image {name} or {other} is missing: only {file} fits both.")
        sample.annotations.extend(annotations[picture.id])
        sample.captions.extend(captions[picture.id])
    return Dataset(list(samples.values()), instances.classes())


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
