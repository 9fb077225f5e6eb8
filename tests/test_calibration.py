"""The parts of `vllm-pti calibrate`, and one small run of it."""

import json
import random

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import DIRECTIONS
from photos import BOX, DESCRIBE, MODEL, ONE_TILE, ask, photo

from vllm_pti.attention import GROUPED
from vllm_pti.calibration import fit as fitting
from vllm_pti.calibration.choice import best, objections
from vllm_pti.calibration.forcing import Forcing
from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.loss import Weights, loss
from vllm_pti.calibration.marks import Marker
from vllm_pti.calibration.views import View, objects_in, random_box, whole
from vllm_pti.cli import main
from vllm_pti.cli.options import load_data
from vllm_pti.local_model import LocalModel
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors
from vllm_pti.words import ObjectWords

PLAIN = {"CHAIRi": 10, "CHAIRi, distinct": 20, "recall": 50, "words": 100}
PLAIN |= {"repeated 4-grams": 5, "POPE accuracy": 80}
BETTER = PLAIN | {"CHAIRi": 5, "CHAIRi, distinct": 10}


@pytest.fixture(scope="module")
def local():
    local = LocalModel(MODEL, ONE_TILE, "float32")
    local.model.set_attn_implementation({"text_config": GROUPED})
    return local


@pytest.fixture
def cat(coco):
    dataset, words = load_data(coco, None)
    return dataset.samples[0], words


def test_what_is_fitted_is_what_is_served(local, cat, oracle, vectors_file, monkeypatch):
    monkeypatch.setattr("vllm_pti.calibration.forcing.CANDIDATES", len(local.processor.tokenizer))
    expected = oracle.answer(ask(), dict.fromkeys(DIRECTIONS, 1))
    directions = torch.from_numpy(Vectors.load(vectors_file).directions)
    forcing = Forcing(local, cat[1], Weights())
    plain = forcing.plain_pass(Lesson(whole(*cat), DESCRIBE), expected.tokens)
    logits = forcing.steered_logits(plain, directions)
    assert logits.argmax(-1).tolist() == plain.marks.taken.tolist()
    assert logits.log_softmax(-1).amax(-1).tolist() == pytest.approx(expected.logprobs, abs=1e-3)
    first = oracle.answer(ask()).logprobs[0]
    assert plain.logits[0].log_softmax(-1).max() == pytest.approx(first, abs=1e-3)


def test_a_fit_lowers_the_loss_and_resumes_to_the_same_result(local, cat, tmp_path, monkeypatch):
    forcing = Forcing(local, cat[1], Weights())
    lessons = [Lesson(whole(*cat), DESCRIBE, " A cat sits by a cup.")] * 8

    def fit(lessons, name):
        return fitting.fit(forcing, lessons, (30, 3, 64), tmp_path / name)

    def total(directions):
        return forcing.total_loss(lessons[:1], torch.from_numpy(directions))

    monkeypatch.setattr(fitting, "SAVE_EVERY", 1)
    directions = fit(lessons, "whole")
    assert total(directions) < total(0 * directions) - 0.05
    with pytest.raises(AttributeError):
        fit([*lessons[:4], *[None] * 4], "cut")
    np.testing.assert_allclose(fit([*[None] * 4, *lessons[4:]], "cut"), directions, atol=1e-6)

    monkeypatch.setattr(fitting, "GRID", [(-1, -1), (1, 1), (0, 0)])
    vectors = Vectors(directions, Metadata(model=MODEL))
    assert fitting.search_strengths(forcing, lessons[:1], vectors) == Strengths.both(1, 1)


@pytest.mark.parametrize(
    "text, word, sign",
    [
        ("I see a", " puppy", 1),
        ("I see a", " cats", -1),
        ("I see a", " car", 0),
        ("I see a", " tree", 0),
        ("I see a hot", " dog", -1),
        ("A dog and a", " dog", 0),
        ("A cat and a", " cat", -1),
        ("So it is on and on and so it is on and on and so it is on and", " on", -1),
    ],
)
def test_which_next_words_the_loss_favours(local, text, word, sign):
    tokenizer = local.processor.tokenizer
    marker = Marker(tokenizer, ObjectWords(["dog", "hot dog", "cat", "car"]))
    *answer, token, neutral = tokenizer.encode(f"{text}{word} thing", add_special_tokens=False)
    candidates = sorted({*answer, token, neutral})
    view = View(None, present=frozenset({"dog"}), unsure=frozenset({"car"}))
    marks = marker.mark([*answer, neutral], candidates, view)
    logits = 30.0 * torch.nn.functional.one_hot(marks.taken, len(candidates))
    logits[-1, candidates.index(token)] = 30
    plain = logits.requires_grad_().log_softmax(-1)
    loss(plain.detach(), plain, marks, None, Weights()).backward()
    assert -logits.grad[-1, candidates.index(token)].round(decimals=2).sign() == sign


@pytest.mark.parametrize("truth", [True, False])
def test_the_loss_favours_the_right_verdict(local, truth):
    tokenizer = local.processor.tokenizer
    (yes,), (no,) = tokenizer([" Yes", " No"], add_special_tokens=False)["input_ids"]
    marks = Marker(tokenizer, ObjectWords(["dog"])).mark([no], [yes, no], View(None, frozenset()))
    plain, says_yes = torch.tensor([[[0.5, 0.5]], [[0.6, 0.4]]]).log()
    assert (loss(plain, says_yes, marks, truth, Weights()) < 0) == truth


def test_a_crop_knows_which_objects_it_still_shows(cat):
    seen, area = set(), (BOX[2] - BOX[0]) * (BOX[3] - BOX[1])
    for seed in range(200):
        box = random_box(cat[0], random.Random(seed))
        across, down = (min(BOX[2 + n], box[2 + n]) - max(BOX[n], box[n]) for n in (0, 1))
        share = max(0, across) * max(0, down) / area
        state = tuple("cat" in classes for classes in objects_in(box, *cat))
        assert state == (share >= 0.3, 0 < share < 0.3)
        seen.add(state)
    assert len(seen) >= 2


@pytest.mark.parametrize(
    "change, objection",
    [
        ({"recall": 49.9}, "recall"),
        ({"words": 89}, "length"),
        ({"words": 111}, "length"),
        ({"repeated 4-grams": 7.1}, "repetition"),
        ({"POPE accuracy": 78.9}, "POPE"),
        ({"CHAIRi, distinct": 20}, "no fewer objects"),
    ],
)
def test_a_setting_that_breaks_a_guard_is_never_chosen(change, objection):
    broken = PLAIN | {"CHAIRi": 0, "CHAIRi, distinct": 0} | change
    (found,) = objections(broken, PLAIN)
    assert objection in found
    assert best({"broken": broken}, PLAIN) is None
    assert (
        best({"broken": broken, "fair": BETTER | {"CHAIRi, distinct": 15}, "best": BETTER}, PLAIN)
        == "best"
    )


@pytest.mark.matrix
def test_a_run_with_boxes_only_and_classes_of_its_own(tmp_path):
    names = ["rocket", "astronaut"]
    content = {"categories": [{"id": n, "name": n} for n in names], "images": [], "annotations": []}
    for number, name in enumerate(names * 4):
        photo(name).resize((64, 64)).save(tmp_path / f"{number}.png")
        content["images"].append(
            {"id": number, "file_name": f"{number}.png", "width": 64, "height": 64}
        )
        content["annotations"].append(
            {"image_id": number, "category_id": name, "bbox": [9, 9, 30, 40]}
        )
    (tmp_path / "instances.json").write_text(json.dumps(content))

    def calibrate(*flags):
        flags = ["--coco", tmp_path, "-o", tmp_path / "out", "--max-tokens=1", "--passes=1", *flags]
        flags += ["--mm-processor-kwargs", json.dumps(ONE_TILE)]
        return CliRunner().invoke(main, ["calibrate", MODEL, *map(str, flags)])

    result = calibrate()
    assert result.exit_code == 0, result.output
    vectors = Vectors.load(tmp_path / "out")
    # One token names no object, so no setting can invent fewer.
    assert "Nothing beat the plain model" in result.stdout and not vectors.metadata.recommended
    assert len(vectors.metadata.measured["settings"]) == 5 and vectors.metadata.made["images"] == 6
    assert np.linalg.norm(vectors.directions, axis=-1).max() > 0.02

    assert "too few true and false objects" in result.stdout and not vectors.metadata.detector

    again = calibrate()
    assert again.stdout == result.stdout and "Starting a server" not in again.stderr
    assert "from other data or options" in calibrate("--seed", 1).stderr
