"""`vllm-pti extract`, on the real model, against directions worked out here."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from photos import BOX, CAPTIONS, MODEL, ONE_TILE, photo
from PIL import Image

from vllm_pti.cli import main
from vllm_pti.coco import load_coco
from vllm_pti.contrasts import random_contrast
from vllm_pti.extract import aggregate
from vllm_pti.vectors import Vectors

PROMPT = "Please help me describe this image in detail."


def extract(coco, *flags, model=MODEL):
    flags = [
        "--coco",
        coco,
        "-o",
        coco / "out",
        "--mm-processor-kwargs",
        json.dumps(ONE_TILE),
        *flags,
    ]
    return CliRunner().invoke(main, ["extract", model, *map(str, flags)])


@torch.inference_mode()
def cached(oracle, image, text):
    """[2, layers, heads, dim] for the image's mean row, and the same for the last row."""
    inputs = oracle.encode(f"<|im_start|>User:<image>{text}<end_of_utterance>\nAssistant:", [image])
    layers = oracle.model(**inputs).past_key_values.layers
    rows = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers], 1)
    start = inputs["input_ids"][0].tolist().index(oracle.model.config.image_token_id)
    return rows[..., start : start + 64, :].mean(-2), rows[..., -1, :]


def test_the_mean_directions_are_the_papers(coco, oracle):
    result = extract(coco, "--aggregate", "mean", "--dtype", "float32", "--recommend", 0.1, 0.2)
    assert result.exit_code == 0, result.output
    image = text = 0
    for name, (_, objects, rest) in CAPTIONS.items():
        inside, outside = Image.new("RGB", photo(name).size), photo(name).copy()
        inside.paste(photo(name).crop(BOX), BOX)
        outside.paste("black", BOX)
        image += cached(oracle, inside, PROMPT)[0] - cached(oracle, outside, PROMPT)[0]
        text += cached(oracle, photo(name), objects)[1] - cached(oracle, photo(name), rest)[1]
    # Before any attention, the last token's value cannot depend on the text.
    assert text[1, 0].abs().max() < 1e-5
    text[1, 0] = 0

    vectors = Vectors.load(coco / "out")
    expected = F.normalize(torch.cat([image, text]), dim=-1)
    np.testing.assert_allclose(vectors.directions, expected, atol=1e-3)
    assert vectors.metadata.recommended.values() == [0.1, 0.2, 0.1, 0.2]
    assert (vectors.metadata.model, vectors.metadata.preprocessing) == (MODEL, ONE_TILE)


def test_a_random_mask_without_captions_steers_image_rows_only(coco):
    (coco / "captions.json").unlink()
    result = extract(coco, "--random-mask", 0.5, "--pairs", 1, "--dtype", "float32")
    vectors = Vectors.load(coco / "out")
    assert "image rows only" in result.stdout
    np.testing.assert_allclose(np.linalg.norm(vectors.directions[:2], axis=-1), 1, atol=1e-5)
    assert not vectors.directions[2:].any()
    assert vectors.metadata.made["contrast"] == "random mask of 0.5"


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.99])
def test_a_random_mask_blacks_out_its_share_of_the_negative(coco, ratio):
    sample = load_coco(coco).samples[0]
    (positive, _), (negative, _) = random_contrast(sample, ratio, random.Random(0))
    black = ~np.asarray(negative).any(-1)
    assert black.mean() == pytest.approx(ratio, abs=0.01)
    assert np.array_equal(positive, photo("cat"))
    assert np.array_equal(np.asarray(negative)[~black], np.asarray(positive)[~black])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_component_spans_heads_and_points_to_the_largest_score(sign):
    # Two heads of two values. The pairs vary along (0.6, 0 | 0.8, 0), and one lies far out.
    mean, component = np.array([0, 0.8, 0, 0.6]), np.array([0.6, 0, 0.8, 0])
    pairs = mean + sign * np.array([4, -1, -1, -2])[:, None] * component
    differences = np.broadcast_to(pairs.reshape(4, 1, 1, 2, 2), (4, 2, 1, 2, 2))
    expected = [[sign * 0.6, 0.8], [sign * 0.8, 0.6]]
    np.testing.assert_allclose(aggregate(differences, True)[0, 0], expected, atol=1e-6)
    np.testing.assert_allclose(aggregate(differences, False)[0, 0], [[0, 1], [0, 1]], atol=1e-6)


def test_pairs_that_do_not_differ_give_no_direction():
    assert not aggregate(np.zeros((3, 2, 1, 2, 2)), True).any()


def test_faults_are_named_before_the_model_loads(coco):
    absent = str(coco / "no-model")
    assert "does not load as a vision-language model" in extract(coco, model=absent).stderr
    assert "can be written to" in extract(coco, "-o", coco / "no/out", model=absent).stderr
    (coco / "cat.png").write_bytes((coco / "cat.png").read_bytes()[:5000])
    assert "cat.png cannot be read" in extract(coco, model=absent).stderr


def test_preprocessing_that_the_processor_would_ignore_is_refused(coco):
    result = extract(coco, "--mm-processor-kwargs", '{"do_image_spliting": false}')
    assert result.exit_code == 1 and "do_image_spliting" in result.stderr
