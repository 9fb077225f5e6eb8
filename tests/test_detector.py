"""Fitting the detector, and scoring it."""

import json

import numpy as np
import pytest
from photos import MODEL
from servers import API_KEY

from vllm_pti.calibration.examples import Example, Text, captions, labels, read_examples
from vllm_pti.calibration.regression import regress
from vllm_pti.calibration.views import View
from vllm_pti.catalog import Catalog, shipped
from vllm_pti.coco import load_coco
from vllm_pti.detector import Signals
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.endpoint import Endpoint
from vllm_pti.evaluation.ranking import auroc, calibration_error
from vllm_pti.evaluation.runner import Runner
from vllm_pti.evaluation.swaps import swaps
from vllm_pti.sadt.judge import threshold
from vllm_pti.sadt.options import Check, Repair
from vllm_pti.sadt.scene import Served
from vllm_pti.vectors import Vectors
from vllm_pti.words import ObjectWords


def examples(count, telling):
    """Attention in layer 5 and the lens in layer 7 are lower, by `telling`, for a false object."""
    rng = np.random.default_rng(0)
    for number, false in enumerate(rng.random(count) < 0.3):
        attention, lens = rng.normal(size=(2, 8)) - telling * false * np.eye(8)[[5, 7]]
        signals = Signals(
            position=3,
            logprob=-1,
            entropy=1,
            asked=0,
            image_attention=dict(enumerate(np.exp(attention))),
            lens_best=dict(enumerate(lens)),
            lens_attended={},
            states=rng.normal(size=(2, 40)).tolist(),
        )
        yield Example(signals, false, "plain", str(number // 4))


def test_a_fit_finds_the_layers_that_tell_and_is_calibrated():
    detector = regress(list(examples(2000, 1.5)))
    assert 5 in detector.attention_layers and detector.lens_layers == [7]
    # Two independent shifts of 1.5 deviations allow 0.933.
    assert detector.measured["plain"]["AUROC"] == pytest.approx(0.933, abs=0.025)
    assert detector.measured["plain"]["calibration error"] < 0.05


def test_noise_measures_as_chance_and_too_little_gives_no_detector():
    assert regress(list(examples(300, 0))).measured["plain"]["AUROC"] == pytest.approx(0.5, abs=0.1)
    assert regress(list(examples(60, 2))) is None and regress([]) is None


def test_auroc_counts_weighted_pairs():
    rng = np.random.default_rng(0)
    scores, false, weights = (
        rng.integers(5, size=40),
        rng.random(40) < 0.4,
        rng.integers(3, size=(9, 40)),
    )
    for row, got in zip(weights, auroc(scores, false, weights), strict=True):
        high, low = (np.repeat(scores[some], row[some]) for some in (false, ~false))
        assert got == pytest.approx((np.sign(high[:, None] - low).mean() + 1) / 2)


def test_calibration_error_by_hand():
    chances, false = np.array([0.21, 0.29, 1.0, 0.5]), np.array([True, False, False, True])
    assert calibration_error(chances, false, np.array([[1, 1, 2, 0]])) == pytest.approx([2.5 / 4])


def test_labels_follow_the_finders_names():
    view = View(None, frozenset({"dining table"}), frozenset({"cup"}))
    text = Text(view, "", "Two dogs, a cup and a tree by the coffee table.", "plain")
    words = ObjectWords(["dog", "cup", "dining table"])
    assert labels(text, words) == {"dog": True, "coffee table": False}


@pytest.mark.parametrize(
    "caption, swapped",
    [("A cat sits.", "An apple sits."), ("Two cats sit.", "Two apples sit."), ("Cat!", "Apple!")],
)
def test_a_swap_keeps_the_grammar(coco, caption, swapped):
    (coco / "captions.json").write_text(
        json.dumps({"annotations": [{"image_id": "cat", "caption": caption}]})
    )
    dataset = load_coco(coco)
    dataset.categories[:] = ["cat", "apple"]
    assert next(swaps(dataset, ObjectWords(dataset.categories)))[1:] == (caption, swapped)


def test_examples_are_read_from_a_server(default_server, coco):
    dataset, words = load_coco(coco), ObjectWords(["cat", "cup"])
    runner = Runner(coco / "run", Endpoint(default_server.url, API_KEY), 4)
    found = read_examples(runner, list(captions(dataset, words)), words, 30)
    assert {e.false for e in found} == {True, False}
    assert all((e.signals.asked > 0) == e.false for e in found)
    assert all(np.shape(e.signals.states) == (2, 576) for e in found)
    assert list(found[0].signals.lens_best) == list(range(23, 31))


def test_a_repair_acts_on_a_weak_doubt_only_for_a_calibrated_class():
    served = Served(None, None, Vectors.load(shipped(MODEL)["default"]).metadata.detector)
    names = ["coffee table", "Hot_Dog", "table lamp", "sky"]
    assert [threshold(name, served, Repair()) for name in names] == [0.2, 0.2, 0.5, 0.5]
    others = [Check(), Repair(method="ask"), Repair(threshold=0)]
    assert [threshold("dog", served, check) for check in others] == [0.5, 0.5, 0]


def test_only_a_detector_for_this_model_is_used(tmp_path):
    vectors, path = Vectors.load(shipped(MODEL)["default"]), tmp_path / "other"
    assert Catalog.load([], MODEL, vectors.shape).detector == vectors.metadata.detector is not None
    vectors.metadata.model = "other"
    vectors.save(path)
    assert Catalog.load([f"other={path}"], MODEL, vectors.shape).detector is None
    vectors.metadata.detector.attention_layers = [30]
    vectors.save(path)
    with pytest.raises(PTIError, match="reads a layer"):
        Vectors.load(path)
