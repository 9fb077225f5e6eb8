"""Chats about scikit-image's public-domain photographs."""

import base64
import io
import json
from functools import cache

import skimage.data
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
DESCRIBE = "Describe this image in detail."
BOX = (40, 30, 200, 150)
# photo: its caption, that caption's object words, and the rest of it
CAPTIONS = {
    "cat": ("A kitten stares, as cats do.", "kitten, cats.", "A stares, as do."),
    "coffee": ("Coffee in a red cup.", "cup.", "Coffee in a red."),
}


@cache
def photo(name):
    """`cat`, `coffee`, `astronaut` or `rocket`."""
    image = Image.fromarray(getattr(skimage.data, name)())
    image.thumbnail((384, 384))
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def part_of(source):
    """From a file's bytes, or a URL."""
    if isinstance(source, bytes):
        source = f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": source}}


@cache
def image_part(name):
    return part_of(saved(photo(name)))


def turn_by(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def ask(name="cat", text=DESCRIBE):
    return [turn_by("user", image_part(name), text)]


def write_coco(folder):
    """A COCO folder of the photographs in CAPTIONS, each with one object in BOX."""
    left, top, right, bottom = BOX
    instances = {"images": [], "annotations": [], "categories": []}
    for name, category in zip(CAPTIONS, ("cat", "cup"), strict=True):
        photo(name).save(folder / f"{name}.png")
        size = dict(zip(("width", "height"), photo(name).size, strict=True))
        instances["images"].append({"id": name, "file_name": f"{name}.png", **size})
        instances["categories"].append({"id": name, "name": category})
        box = [left, top, right - left, bottom - top]
        instances["annotations"].append({"image_id": name, "category_id": name, "bbox": box})
    captions = [{"image_id": name, "caption": texts[0]} for name, texts in CAPTIONS.items()]
    (folder / "instances.json").write_text(json.dumps(instances))
    (folder / "captions.json").write_text(json.dumps({"annotations": captions}))
    return folder
