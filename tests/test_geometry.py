"""A marker at a known place must land in the tokens whose boxes cover it."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessor, LlavaImageProcessor, Qwen2VLImageProcessor

from vllm_pti.sadt.geometry import LAYOUTS, Placeholder

CLIP = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}


def marked(size, x, y, side=8):
    image = Image.new("RGB", size, "grey")
    left, top = round(x * size[0] - side / 2), round(y * size[1] - side / 2)
    image.paste("red", (left, top, left + side, top + side))
    return image


def holds(box, x, y, slack=0.01):
    return box[0] - slack <= x <= box[2] + slack and box[1] - slack <= y <= box[3] + slack


def clip_tokens(processor, image):
    pixels = processor(image, return_tensors="pt")["pixel_values"]
    return torch.nn.functional.unfold(pixels, 14, stride=14)[0].T


def qwen_tokens(processor, image):
    return processor(image, return_tensors="pt")["pixel_values"].unflatten(0, (-1, 4)).flatten(1)


@pytest.mark.parametrize(
    "kind, processor, tokens",
    [
        ("llava", CLIPImageProcessor(**CLIP), clip_tokens),
        ("llava", CLIPImageProcessor(**CLIP | {"size": {"shortest_edge": 400}}), clip_tokens),
        ("llava", LlavaImageProcessor(**CLIP, do_pad=True), clip_tokens),
        ("qwen2_vl", Qwen2VLImageProcessor(), qwen_tokens),
    ],
    ids=["cropped", "cropped all round", "padded", "resized"],
)
def test_the_pixels_of_a_token_are_in_its_box(kind, processor, tokens):
    rng = random.Random(0)
    for _ in range(20):
        size = rng.randint(200, 600), rng.randint(200, 600)
        x, y = (0.5 + rng.uniform(-0.4, 0.4) * min(size) / side for side in size)
        change = tokens(processor, marked(size, x, y, 4)) - tokens(processor, marked(size, 9, 9))
        boxes = LAYOUTS[kind](
            Placeholder(*size, len(change), ""), SimpleNamespace(image_processor=processor)
        )
        box = boxes[change.abs().sum(1).argmax()]
        assert holds(box, x, y) and (box[2:] - box[:2]).max() < 0.16
        assert boxes.min() >= 0 and boxes.max() <= 1


@pytest.mark.parametrize(
    "size, preprocessing, tiles",
    [
        ((500, 300), {"do_image_splitting": False}, 1),
        ((300, 900), {"size": {"longest_edge": 1024}}, 3),
    ],
)
def test_smolvlms_features_change_where_the_box_says(oracle, size, preprocessing, tiles):
    x, y = 0.82, 0.72
    images = marked(size, x, y), marked(size, 9, 9)
    inputs = [oracle.encode("<image>", [image], preprocessing) for image in images]
    # Without the encoder between them, whose attention spreads a change over every token.
    model, pixels = oracle.model.model, inputs[0]["pixel_values"] - inputs[1]["pixel_values"]
    with torch.inference_mode():
        patches = model.vision_model.embeddings.patch_embedding(pixels[0].abs())
        patches -= model.vision_model.embeddings.patch_embedding(0 * pixels[0])
        change = (
            model.connector(patches.flatten(2).mT.contiguous()).flatten(0, 1).norm(dim=1).numpy()
        )
    text = oracle.processor.decode(inputs[0]["input_ids"][0])
    boxes = LAYOUTS["idefics3"](Placeholder(*size, len(change), text), None)
    assert len(boxes) == 64 * tiles
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    assert math.isclose(areas.sum(), min(tiles, 2))
    # Once among the tiles, and once in the whole image.
    for part in filter(len, np.split(np.arange(len(boxes)), [-64])):
        assert holds(boxes[part[change[part].argmax()]], x, y)
