"""Vectors files, their names, and how a request's options resolve against them."""

import json
import random
from dataclasses import asdict

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

from vllm_pti.calibration.choice import best
from vllm_pti.calibration.loss import Weights
from vllm_pti.catalog import Catalog, shipped
from vllm_pti.cli import main
from vllm_pti.errors import PTIError
from vllm_pti.options import Options
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import TENSORS, Metadata, Vectors

SHAPE = (2, 3, 4)
SMOL, SMOL_SHAPE = "HuggingFaceTB/SmolVLM-256M-Instruct", (30, 3, 64)
RECOMMENDED = Strengths(lambda_k_img=0.5, lambda_v_img=1, lambda_k_txt=2, lambda_v_txt=4)
HEADER = {"format_version": "1", "metadata": '{"model": "owner/model"}'}
ONES = {name: np.ones(SHAPE, np.float32) for name in TENSORS}


def saved(path, model="owner/model", recommended=RECOMMENDED, shape=SHAPE):
    directions = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    Vectors(directions, Metadata(model=model, recommended=recommended)).save(path)
    return str(path)


def resolve(path, pti):
    return Catalog.load([path], "owner/model", SHAPE).resolve(Options.from_field(pti)).strengths


@pytest.mark.parametrize(
    "pti, expected",
    [
        (True, [0.5, 1, 2, 4]),
        ({}, [0.5, 1, 2, 4]),
        ({"lambda_k": None}, [0.5, 1, 2, 4]),
        ({"lambda_k": 0}, [0, 1, 0, 4]),
        ({"lambda_v": 3, "lambda_v_txt": 0}, [0.5, 3, 2, 0]),
        ({"scale": 0.5, "lambda_k_img": -10}, [-5, 0.5, 1, 2]),
    ],
    ids=str,
)
def test_the_most_specific_strength_wins(tmp_path, pti, expected):
    assert resolve(saved(tmp_path / "v"), pti).values() == expected


def test_a_file_that_recommends_nothing_needs_strengths(tmp_path):
    path = saved(tmp_path / "v", recommended=None)
    assert resolve(path, {"lambda_v": 1}).values() == [0, 1, 0, 1]
    for pti in (True, {"scale": 2}):
        with pytest.raises(PTIError, match="recommend no strengths"):
            resolve(path, pti)


def test_a_direction_of_zeros_is_reported_as_unsteered(tmp_path):
    save_file(ONES | {"text.value": np.zeros(SHAPE, np.float32)}, tmp_path / "v", HEADER)
    assert resolve(str(tmp_path / "v"), {"lambda_v": 1}).values() == [0, 1, 0, 0]


def test_names(tmp_path):
    one, two = (saved(tmp_path / f"{n}.safetensors", SMOL, shape=SMOL_SHAPE) for n in ("a", "b"))

    def names(*specs):
        return list(Catalog.load(specs, SMOL, SMOL_SHAPE).files)

    assert names() == names(one) == ["default", "paper"]
    assert names(one, two, f"c={two}") == ["default", "b", "c", "paper"]
    assert names(f"mine={one}") == ["mine", "paper"]
    assert Catalog.load([f"paper={one}"], SMOL, SMOL_SHAPE).get("paper").metadata.made == {}
    with pytest.raises(PTIError, match="Two vectors files are named 'b'"):
        names(one, two, two)


def test_another_models_file_loads_only_by_name(tmp_path):
    path = saved(tmp_path / "v", "owner/other")
    with pytest.raises(PTIError, match="was made for owner/other, not owner/model"):
        Catalog.load([path], "owner/model", SHAPE)
    assert Catalog.load([f"borrowed={path}"], "owner/model", SHAPE).foreign == ["borrowed"]


@pytest.mark.parametrize(
    "model", ["/models/model/", "mirror/model", "/hub/models--owner--model/snapshots/abc123"]
)
def test_a_local_copy_is_the_same_model(tmp_path, model):
    assert not Catalog.load([saved(tmp_path / "v")], model, SHAPE).foreign


@pytest.fixture(params=[("256M", SMOL_SHAPE), ("500M", (32, 5, 64))], ids=["256M", "500M"])
def catalog(request):
    size, shape = request.param
    return Catalog.load([], f"HuggingFaceTB/SmolVLM-{size}-Instruct", shape)


def test_shipped_paper_vectors_are_unit_and_recommend_strengths_that_did_no_harm(catalog):
    assert list(catalog.files) == ["default", "paper"]
    vectors = catalog.get("paper")
    lengths = np.linalg.norm(vectors.directions, axis=-1)
    assert np.allclose(lengths[lengths > 0], 1, atol=1e-5) and (lengths > 0).mean() > 0.9
    *_, chosen, refused = vectors.metadata.measured["strengths"]
    assert refused["harm"] and not chosen["harm"]
    assert vectors.metadata.recommended == Strengths.both(chosen["lambda_k"], chosen["lambda_v"])


def test_the_shipped_fit_is_from_todays_loss_and_passed_todays_guards(catalog):
    metadata = catalog.get("default").metadata
    trials = dict(metadata.measured["settings"])
    plain, strengths = trials.pop("plain"), metadata.recommended
    assert best(trials, plain) == f"fitted at {strengths.lambda_k_img}, {strengths.lambda_v_img}"
    assert metadata.made["weights"] == asdict(Weights())


@pytest.mark.parametrize(
    "tensors, header, cause",
    [
        (ONES, None, "vllm-pti did not write it"),
        (ONES, HEADER | {"format_version": "2"}, "format version is 2"),
        (ONES, HEADER | {"metadata": "{}"}, "metadata.model: Field required"),
        (ONES, HEADER | {"metadata": "{"}, "cannot be used"),
        ({"image.key": ONES["image.key"]}, HEADER, "lacks the tensor image.value"),
        (ONES | {"text.key": np.ones((2, 3, 5), np.float32)}, HEADER, r"text.key is F32 \[2, 3, 5"),
        (ONES | {"text.key": np.ones(SHAPE, np.float16)}, HEADER, "text.key is F16"),
        (ONES | {"text.key": np.full(SHAPE, np.nan, np.float32)}, HEADER, "not finite"),
        (ONES | {"text.key": np.full(SHAPE, 1e30, np.float32)}, HEADER, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_its_fault(tmp_path, tensors, header, cause):
    save_file(tensors, tmp_path / "v", header)
    with pytest.raises(PTIError, match=cause):
        Vectors.load(tmp_path / "v")


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    whole = shipped(SMOL)["default"].read_bytes()
    for length in [0, 7, 8, 20, *random.Random(0).sample(range(len(whole)), 20)]:
        (tmp_path / "v").write_bytes(whole[:length])
        with pytest.raises(PTIError, match="is truncated"):
            Vectors.load(tmp_path / "v")


def test_inspect(tmp_path):
    described = json.loads(CliRunner().invoke(main, ["inspect", saved(tmp_path / "v")]).stdout)
    assert described["model"] == "owner/model" and described["recommended"]["lambda_v_txt"] == 4
    assert described["shape"] == {"layers": 2, "kv_heads": 3, "head_dim": 4}
    failed = CliRunner().invoke(main, ["inspect", str(tmp_path / "absent")])
    assert failed.exit_code == 1 and "absent does not exist" in failed.stderr
