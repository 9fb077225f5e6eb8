"""Each model family, on a tiny checkpoint."""

import random

import numpy as np
import pytest
import torch
from checkpoints import FAMILIES
from oracle import DIRECTIONS
from photos import DESCRIBE, ask, part_of, photo, saved, turn_by
from PIL import Image
from tiny import PTI

from vllm_pti.calibration.fit import fit
from vllm_pti.calibration.forcing import Forcing
from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.loss import Weights
from vllm_pti.calibration.views import View, whole
from vllm_pti.cli.options import load_data
from vllm_pti.contrasts import object_contrast
from vllm_pti.extract import extract
from vllm_pti.local_model import LocalModel
from vllm_pti.sadt.geometry import LAYOUTS, Placeholder
from vllm_pti.vectors import Vectors

MARKS = {"gemma3": [pytest.mark.each_release]}
MARKS["qwen3_vl"] = [pytest.mark.matrix, pytest.mark.each_release]
SERVED = [
    pytest.param(name, marks=MARKS.get(name, pytest.mark.matrix))
    for name in FAMILIES
    if name != "deepseek_vl"  # Stock vLLM cannot load it.
]


def prefill(oracle, image, text=DESCRIBE):
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    prompt = oracle.processor.apply_chat_template(chat, add_generation_prompt=True)
    return oracle.prefill(prompt, [image], None)


def causal(local):
    """As vLLM's CPU backend and the oracle are, where Gemma's image tokens see each other."""
    encode = local.encode

    def without_types(*args):
        inputs = encode(*args)
        inputs.pop("token_type_ids", None)
        return inputs

    local.encode = encode if torch.cuda.is_available() else without_types
    return local


def assert_boxes_hold_their_pixels(oracle, image, boxes):
    """A marker in the middle of a token's box changes that token, and few others."""

    def tokens(picture):
        _, rows, _, states = prefill(oracle, picture)
        return states[0][rows]

    plain = tokens(image)
    for place, box in boxes.items():
        corners = np.reshape(box, (2, 2)) * image.size
        reach = np.maximum(np.diff(corners, axis=0)[0] / 4, 0.5) * [[-1], [1]]
        marked = image.copy()
        marked.paste("lime", (corners.mean(0) + reach).round().astype(int).ravel().tolist())
        change = (tokens(marked) - plain).norm(dim=1)
        assert change[place] > 0.2 * change.max(), (image.size, place, box)
        assert (change > 0.2 * change.max()).float().mean() < 0.2


@pytest.mark.parametrize("family", FAMILIES)
def test_extraction_is_the_difference_of_the_oracles_image_rows(tiny, family, coco):
    model, (dataset, words) = tiny(family), load_data(coco, None)
    local = causal(LocalModel(str(model.folder), {}, "float32"))
    directions = extract(lambda: local, dataset, words, with_component=False).directions

    def mean_row(image, text):
        _, rows, cache, _ = prefill(model.oracle, image, text)
        pairs = [torch.cat([layer.keys, layer.values])[:, :, rows] for layer in cache.layers]
        return torch.stack(pairs, 1).mean(-2)

    pairs = map(object_contrast, dataset.samples)
    total = sum(mean_row(*pair.positive) - mean_row(*pair.negative) for pair in pairs)
    assert directions[:2] == pytest.approx(torch.nn.functional.normalize(total, dim=-1), abs=1e-3)
    assert np.linalg.norm(directions[2:, 1:], axis=-1) == pytest.approx(1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_sees_what_is_served_and_lowers_its_loss(tiny, family, coco):
    model, (dataset, words) = tiny(family), load_data(coco, None)
    forcing = Forcing(causal(LocalModel(str(model.folder), {}, "float32")), words, Weights())
    cat, vectors = whole(dataset.samples[0], words), Vectors.load(model.file)
    expected = model.oracle.answer(ask(), dict.fromkeys(DIRECTIONS, 1))
    plain = forcing.plain_pass(Lesson(cat, DESCRIBE), expected.tokens)
    # An image of another shape, in between, must not move the first one's positions.
    photo("astronaut").resize((60, 300)).save(coco / "tall.png")
    forcing.plain_pass(Lesson(View(coco / "tall.png", frozenset()), DESCRIBE), expected.tokens)
    logits = forcing.steered_logits(plain, torch.from_numpy(vectors.directions))
    theirs = model.oracle.choices(ask(), dict.fromkeys(DIRECTIONS, 1), expected.tokens[:-1])
    assert (logits - theirs[:, plain.candidates]).std(1).max() < 1e-3

    # Random weights give a word next to no chance, so the loss has no slope until they say one.
    forcing.weights = Weights(true=1e4)
    lessons = [Lesson(cat, DESCRIBE, " A cat sits by a cup.")] * 8
    fitted = torch.from_numpy(fit(forcing, lessons, vectors.shape, coco / "checkpoint"))
    assert forcing.total_loss(lessons[:1], fitted) < forcing.total_loss(lessons[:1], 0 * fitted)


@pytest.mark.parametrize("family", sorted(LAYOUTS.keys() & FAMILIES.keys()))
def test_boxes_in_images_of_any_shape(tiny, family):
    oracle, rng = tiny(family).oracle, random.Random(0)
    for size in [(300, 300), *((rng.randint(120, 500), rng.randint(120, 500)) for _ in range(6))]:
        image = Image.new("RGB", size, "grey")
        ids, rows, *_ = prefill(oracle, image)
        placeholder = Placeholder(*size, len(rows), oracle.processor.decode(ids))
        boxes = LAYOUTS[family](placeholder, oracle.processor)
        assert len(boxes) == len(rows) and boxes.min() >= 0 and boxes.max() <= 1
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        places = rng.sample(np.flatnonzero(areas > areas.max() / 20).tolist(), 4)
        assert_boxes_hold_their_pixels(oracle, image, {place: boxes[place] for place in places})


@pytest.mark.parametrize("family", SERVED)
def test_steering_detection_and_evidence_equal_the_oracles(tiny, family):
    model = tiny(family)
    with model.serve() as server:
        model.assert_steers(server)
        assert server.count("blocks_copied") > 0
        assert_boxes_hold_their_pixels(model.oracle, photo("cat"), model.assert_detects(server))
        # Far past any sliding window.
        long = server.answer(ask(), pti=PTI, max_tokens=80)
        assert long == model.oracle.answer(ask(), PTI, tokens=80)
        for size in [(1, 1), (1, 3000), (20_000, 2)]:
            odd = [turn_by("user", part_of(saved(photo("cat").resize(size))), "What is it?")]
            response = server.detect(odd, "A cat.", pti=PTI, method="ask", objects=["cat"])
            assert response.is_success and response.json()["objects"][0]["evidence"], response.text


@pytest.mark.matrix
def test_vllms_transformers_backend(tiny):
    model = tiny("llava")
    with model.serve("--model-impl", "transformers") as server:
        assert "Using Transformers modeling backend" in server.log.read_text()
        model.assert_steers(server)
        model.assert_detects(server)
