"""Where in the upright original image each of its tokens lies."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from transformers.image_processing_utils import select_best_resolution

WHOLE = np.array([0, 0, 1, 1])


class Placeholder(NamedTuple):
    width: int
    height: int
    patches: int
    text: str  # Its tokens, decoded, with the separators among them.


def grid(rows: int, columns: int) -> np.ndarray:
    """[rows · columns, 4 (left, top, right, bottom)], in reading order, over the unit square."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.stack([column, row, column + 1, row + 1], 1) / ([columns, rows] * 2)


def square(patches: int) -> np.ndarray:
    return grid(math.isqrt(patches), math.isqrt(patches))


def inside(boxes: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """`boxes`, given as fractions of `frame`."""
    return np.tile(frame[:2], 2) + boxes * np.tile(frame[2:] - frame[:2], 2)


def squares(image: Placeholder, *frames: np.ndarray) -> np.ndarray:
    """Each of `frames` is stretched to a square, and has as many tokens as any other."""
    return np.concatenate([inside(square(image.patches // len(frames)), f) for f in frames])


def around(image: Placeholder, size: Any) -> np.ndarray:
    """A frame of that width and height, in the image's pixels, about its centre."""
    shares = np.divide(size, [image.width, image.height])
    return np.concatenate([1 - shares, 1 + shares]) / 2


def shapes(count: int) -> list[tuple[int, int]]:
    return [(rows, count // rows) for rows in range(count, 0, -1) if count % rows == 0]


def tiled(image: Placeholder, processor: Any) -> np.ndarray:
    """Any tiles, which the separators number, and then the whole image."""
    last = re.findall(r"<row_(\d+)_col_(\d+)>", image.text)[-1:]
    return squares(image, *(tile for shape in last for tile in grid(*map(int, shape))), WHOLE)


def tiled_by_aspect(image: Placeholder, processor: Any) -> np.ndarray:
    """Any tiles, in the shape that is nearest to the image's, and then the whole image."""
    choices = shapes(image.patches // processor.image_seq_length - 1)
    choices.sort(key=lambda shape: abs(shape[1] / shape[0] - image.width / image.height))
    return squares(image, *(tile for shape in choices[:1] for tile in grid(*shape)), WHOLE)


def panned(image: Placeholder, processor: Any) -> np.ndarray:
    """The whole image, and then any crops along its longer side."""
    crops = image.patches // processor.image_seq_length - 1
    shape = (1, crops) if image.width >= image.height else (crops, 1)
    return squares(image, WHOLE, *(grid(*shape) if crops else ()))


def any_resolution(image: Placeholder, processor: Any) -> np.ndarray:
    """The whole image, and then a finer grid less its padding, with a token after each row."""
    pixels, patch = processor.image_processor, processor.patch_size
    size = np.array([image.height, image.width])
    canvas = np.array(select_best_resolution(tuple(size), pixels.image_grid_pinpoints))
    cells, scale = canvas // patch, (canvas / size).min()
    boxes = inside(grid(*cells), around(image, canvas[::-1] / scale)).reshape(*cells, 4)
    top, left = (cells - (size * scale / patch).round(7).astype(int)) // 2
    boxes = boxes[top : cells[0] - top, left : cells[1] - left].clip(0, 1)
    rows = np.pad(boxes, [(0, 0), (0, 1), (0, 0)]).reshape(-1, 4)
    return np.concatenate([square((pixels.crop_size["height"] // patch) ** 2), rows])


def centred(image: Placeholder, processor: Any) -> np.ndarray:
    """A square about the centre, which crops the image or pads it."""
    pixels, size = processor.image_processor, (image.width, image.height)
    if getattr(pixels, "do_pad", False):
        side = max(size)
    else:
        side = min(size) * pixels.crop_size["height"] / pixels.size["shortest_edge"]
    return squares(image, around(image, side)).clip(0, 1)


def native(image: Placeholder, processor: Any) -> np.ndarray:
    """A grid that keeps the image's aspect as nearly as it can."""
    aspect = image.width / image.height
    return grid(*min(shapes(image.patches), key=lambda s: abs(math.log(s[0] / s[1] * aspect))))


# By `model_type`: all that differs between families. Each takes the model's processor too, and
# gives [patches, 4]. A token that shows nothing of the image has an empty box.
LAYOUTS: dict[str, Callable[[Placeholder, Any], np.ndarray]] = {
    "idefics3": tiled,
    "smolvlm": tiled,
    "internvl": tiled_by_aspect,
    "gemma3": panned,
    "llava": centred,
    "llava_next": any_resolution,
    "qwen2_vl": native,
    "qwen2_5_vl": native,
    "qwen3_vl": native,
}
