"""`vllm-pti bench`: its requests, its statistics, and one whole run. No speed is asserted."""

import json
import subprocess

import pytest
from PIL import Image
from servers import BIN

from vllm_pti.bench.chats import Chats, find_photos
from vllm_pti.bench.results import Comparison, Results, Setup
from vllm_pti.bench.workloads import SUITE
from vllm_pti.errors import PTIError


@pytest.mark.parametrize("name", SUITE)
def test_both_servers_get_the_same_chats_and_only_ours_is_steered(name):
    workload, chats = SUITE[name], Chats([], splits=True)
    stock, ours = (chats.of(workload, "seed", is_stock)[1:] for is_stock in (True, False))
    assert [chat.messages for chat in stock] == [chat.messages for chat in ours]
    assert not any("pti" in chat.fields or "sadt" in chat.fields for chat in stock)
    strengths = {str(chat.fields["pti"]) for chat in ours if chat.fields["pti"]}
    assert len(strengths) == workload.steered * workload.clients * workload.chats
    images = {chat.messages[0]["content"][0]["image_url"]["url"] for chat in ours}
    assert len(images) == (1 if workload.cached else len(ours))
    salts = {chat.fields.get("cache_salt") for chat in stock}
    assert len(salts) == (len(stock) if workload.salted else 1)


def test_an_interval_is_students_over_paired_rounds():
    # The ratios' base-2 logarithms are 0, 1 and 2, and t is 4.3027 for two degrees of freedom.
    ratio, reach = Comparison.of([10, 1, 5], [10, 2, 20]).ratio, 2 ** (4.3027 / 3**0.5)
    assert (ratio.value, ratio.low, ratio.high) == pytest.approx((2, 2 / reach, 2 * reach), 1e-4)
    assert Comparison.of([1], [2]).ratio.low is None
    assert Comparison.of([0, 1], [1, 1]).ratio is None


def test_samples_of_two_setups_never_mix(tmp_path):
    setup = Setup(model="a", flags=[], vectors=[], images=None, vllm="0", device="cpu")
    Results.open(tmp_path, setup).save(tmp_path)
    with pytest.raises(PTIError, match=r"other \['flags'\]"):
        Results.open(tmp_path, setup.model_copy(update={"flags": ["--dtype=half"]}))
    (tmp_path / "results.json").write_text('{"benchmark": "chair"}')
    with pytest.raises(PTIError, match="is not from this `bench`"):
        Results.open(tmp_path, setup)
    with pytest.raises(PTIError, match="holds no"):
        find_photos(tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize("way", ["--together", "--apart"])
def test_a_run_writes_its_ratios_and_a_plot_and_is_not_repeated(tiny, tmp_path, way):
    model = tiny("llava")
    command = [BIN / "vllm-pti", "bench", model.folder, "--vectors", model.file, "-o", tmp_path]
    command += [
        way,
        "--rounds=1",
        "--only=one image",
        "--only=first token",
        "--",
        "--enforce-eager",
    ]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == again.returncode == 0, first.stderr
    assert "Round 1" in first.stderr and "Starting" not in again.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["comparisons"]
    cached, new = rows["one image"], rows["first token"]
    assert cached["prefix_hit_rate"]["plugin"] == cached["prefix_hit_rate"]["stock"] > 0.5
    assert new["prefix_hit_rate"]["plugin"] == 0 and "itl_median" not in new
    assert 0 == cached["edit_share"]["stock"] < cached["edit_share"]["plugin"] < 1
    assert Image.open(tmp_path / "plot.png").width > 1000
