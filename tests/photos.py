"""Chats about scikit-image's public-domain photographs."""

import base64
import io
from functools import cache

import skimage.data
from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
DESCRIBE = "Describe this image in detail."


@cache
def photo(name):
    """`cat`, `coffee`, `astronaut` or `rocket`."""
    image = Image.fromarray(getattr(skimage.data, name)())
    image.thumbnail((384, 384))
    return image


@cache
def image_part(name):
    png = io.BytesIO()
    photo(name).save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def turn_by(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def ask(name="cat", text=DESCRIBE):
    return [turn_by("user", image_part(name), text)]
