"""The parts of `vllm-pti calibrate`, and one small run of it."""

import json
import random

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import DIRECTIONS
from photos import BOX, DESCRIBE, MODEL, ONE_TILE, ask, photo

from vllm_pti.calibration import fit as fitting
from vllm_pti.calibration.choice import best, objections
from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.rewards import Rewards, Weights
from vllm_pti.calibration.views import View, crop, whole
from vllm_pti.cli import main
from vllm_pti.cli.options import load_data
from vllm_pti.local_model import LocalModel
from vllm_pti.vectors import Vectors
from vllm_pti.words import ObjectWords

PLAIN = {"CHAIRi": 10, "CHAIRi, distinct": 20, "recall": 50, "words": 100}
PLAIN |= {"repeated 4-grams": 5, "POPE accuracy": 80}
BETTER = PLAIN | {"CHAIRi": 5, "CHAIRi, distinct": 10}


@pytest.fixture(scope="module")
def local():
    return LocalModel(MODEL, ONE_TILE, "float32")


@pytest.fixture
def cat(coco):
    dataset, words = load_data(coco, None)
    return dataset.samples[0], words


def test_what_is_fitted_is_what_is_served(local, cat, oracle, vectors_file):
    expected = oracle.answer(ask(), dict.fromkeys(DIRECTIONS, 1))
    directions = torch.from_numpy(Vectors.load(vectors_file).directions)
    lesson = Lesson(whole(*cat), DESCRIBE, None)
    plain, steered = fitting.answer_logits(local, lesson, expected.tokens, directions)
    logprobs = steered.log_softmax(-1)[range(len(steered)), expected.tokens]
    assert logprobs.tolist() == pytest.approx(expected.logprobs, abs=1e-3)
    assert plain[0].log_softmax(-1).max() == pytest.approx(
        oracle.answer(ask()).logprobs[0], abs=1e-3
    )


def test_a_fit_lowers_the_loss_and_resumes_to_the_same_result(local, cat, tmp_path, monkeypatch):
    sample, words = cat
    lessons = [Lesson(whole(sample, words), DESCRIBE, None, " A cat sits by a cup.", True)] * 4
    rewards, schedule = (
        Rewards(local.processor.tokenizer, words, Weights()),
        fitting.Schedule(batch=1),
    )

    def fit(lessons, name):
        return fitting.fit(local, lessons, rewards, (30, 3, 64), tmp_path / name, schedule)

    def loss(directions):
        return fitting.lesson_loss(local, lessons[0], rewards, torch.from_numpy(directions))

    monkeypatch.setattr(fitting, "SAVE_EVERY", 1)
    directions = fit(lessons, "whole")
    assert loss(directions) < loss(0 * directions) - 0.05
    with pytest.raises(AttributeError):
        fit([*lessons[:2], None, None], "cut")
    np.testing.assert_allclose(fit([None, None, *lessons[2:]], "cut"), directions, atol=1e-6)


def test_rewards(local):
    tokenizer, weights = local.processor.tokenizer, Weights(false=8, true=2, repeat=1)
    rewards = Rewards(tokenizer, ObjectWords(["dog", "hot dog", "cat", "car"]), weights)
    view = View(None, None, False, frozenset({"dog"}), frozenset({"car"}))

    def worth(text, word):
        *answer, token = tokenizer.encode(text + word, add_special_tokens=False)
        return rewards.for_description([*answer, token], view, len(tokenizer))[-1, token]

    assert [worth("I see a", word) for word in (" puppy", " cats", " car", " tree")] == [
        2,
        -8,
        0,
        0,
    ]
    assert worth("I see a hot", " dog") == -8
    assert worth("A dog and a", " dog") == 0
    assert worth("So it is on and on and so it is on and on and so it is on and", " on") == -1
    (yes,), (no,) = tokenizer([" Yes", " No"], add_special_tokens=False)["input_ids"]
    assert rewards.for_verdict(False, len(tokenizer))[0, [yes, no]].tolist() == [-1, 1]


def test_a_crop_knows_which_objects_it_still_shows(cat):
    seen, area = set(), (BOX[2] - BOX[0]) * (BOX[3] - BOX[1])
    for seed in range(200):
        view = crop(*cat, random.Random(seed))
        across, down = (min(BOX[2 + n], view.box[2 + n]) - max(BOX[n], view.box[n]) for n in (0, 1))
        share = max(0, across) * max(0, down) / area
        state = "cat" in view.present, "cat" in view.unsure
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
        flags = [
            "--coco",
            tmp_path,
            "-o",
            tmp_path / "out",
            "--max-tokens",
            1,
            "--passes",
            1,
            *flags,
        ]
        flags += ["--mm-processor-kwargs", json.dumps(ONE_TILE)]
        return CliRunner().invoke(main, ["calibrate", MODEL, *map(str, flags)])

    result = calibrate()
    assert result.exit_code == 0, result.output
    vectors = Vectors.load(tmp_path / "out")
    # One token names no object, so no setting can invent fewer.
    assert "Nothing beat the plain model" in result.stdout and not vectors.metadata.recommended
    assert len(vectors.metadata.measured["settings"]) == 7 and vectors.metadata.made["images"] == 6
    assert np.linalg.norm(vectors.directions, axis=-1).max() > 0.02

    again = calibrate()
    assert again.stdout == result.stdout and "Starting a server" not in again.stderr
    assert "from other data or options" in calibrate("--seed", 1).stderr
