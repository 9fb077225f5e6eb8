"""Where in the upright original image each of its tokens lies."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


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


def tiled(image: Placeholder, processor: Any) -> np.ndarray:
    """Any tiles, and then the whole image. Each is stretched to a square."""
    last = re.findall(r"<row_(\d+)_col_(\d+)>", image.text)[-1:]
    frames = [*(tile for shape in last for tile in grid(*map(int, shape))), *grid(1, 1)]
    return np.concatenate([inside(square(image.patches // len(frames)), f) for f in frames])


def centred(image: Placeholder, processor: Any) -> np.ndarray:
    """A square about the centre, which crops the image or pads it."""
    size = np.array([image.width, image.height])
    if getattr(processor, "do_pad", False):
        side = size.max()
    else:
        side = size.min() * processor.crop_size["height"] / processor.size["shortest_edge"]
    frame = np.concatenate([1 - side / size, 1 + side / size]) / 2
    return inside(square(image.patches), frame).clip(0, 1)


def native(image: Placeholder, processor: Any) -> np.ndarray:
    """A grid that keeps the image's aspect as nearly as it can."""
    count = image.patches
    choices = (rows for rows in range(1, count + 1) if count % rows == 0)
    rows = min(choices, key=lambda r: abs(math.log(r * r / count * image.width / image.height)))
    return grid(rows, count // rows)


# By `model_type`. Each takes the model's image processor too, and gives [patches, 4].
LAYOUTS: dict[str, Callable[[Placeholder, Any], np.ndarray]] = {
    "idefics3": tiled,
    "smolvlm": tiled,
    "llava": centred,
    "qwen2_vl": native,
    "qwen2_5_vl": native,
    "qwen3_vl": native,
}
