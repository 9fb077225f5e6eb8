"""What only a GPU can show. These tests have not been run on one."""

import numpy as np
import pytest
import torch
from checkpoints import HEAD_DIM, LAYERS, build
from layouts import gpu_cache
from photos import DESCRIBE, write_coco

from vllm_pti.calibration.fit import fit, search_strengths
from vllm_pti.calibration.forcing import Forcing
from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.loss import Weights
from vllm_pti.calibration.views import whole
from vllm_pti.cli.options import load_data
from vllm_pti.extract import extract
from vllm_pti.jobs import Jobs
from vllm_pti.local_model import LocalModel
from vllm_pti.paged_cache import PagedCache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def cache_of(blocks, order="LBNHC"):
    layers, write = gpu_cache(order, 2, blocks, 8, 16, 128, torch.float16, "cuda")
    return PagedCache(layers, torch.randn(1, 2, 2, 2, 8, 128) / 12, write), layers


def jobs(source, target):
    zeros = np.zeros(len(source), np.int64)
    rows, strengths = np.ones((len(source), 16), bool), np.ones((len(source), 2, 2), np.float32)
    return Jobs(np.array(source), np.array(target), zeros, zeros, rows, strengths)


def test_no_step_compiles_or_waits_for_the_device(monkeypatch):
    from triton import knobs

    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(1))
    cache, _ = cache_of(700)
    assert len(compiled) == 1
    torch.cuda._sleep(2_000_000_000)  # About a second.
    for count in (1, 2, 16, 37, 300):
        cache.edit(jobs(range(count), range(count, 2 * count)))
    assert not torch.cuda.current_stream().query()
    assert len(compiled) == 1


def test_queued_edits_keep_their_own_jobs_and_a_captured_graph_sees_them():
    cache, layers = cache_of(101)
    graph, seen = torch.cuda.CUDAGraph(), torch.empty_like(layers[1])
    with torch.cuda.graph(graph):
        seen.copy_(layers[1])
    torch.cuda._sleep(200_000_000)
    for target in range(1, 101):
        cache.edit(jobs([0], [target]))
    graph.replay()
    assert (seen[1:] == seen[1]).all() and not torch.equal(seen[1], seen[0])


@pytest.mark.parametrize("order", ["LBNHC", "LHBNC", "BLHNC"])
def test_a_block_past_two_to_the_31_values(order):
    cache, layers = cache_of(80_000, order)
    for layer in layers:
        layer[-1] = layer[1]
    cache.edit(jobs([1, 79_999], [2, 79_998]))
    assert all(torch.equal(x[2], x[-2]) and not torch.equal(x[-1], x[-2]) for x in layers)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl", "idefics3"])
def test_extraction_and_a_fit_give_what_a_cpu_gives(family, tmp_path):
    build(family, tmp_path / "model")
    dataset, words = load_data(write_coco(tmp_path), None)
    lessons = [Lesson(whole(dataset.samples[0], words), DESCRIBE, " A cat sits by a cup.")] * 4

    def calibrate(device):
        local = LocalModel(str(tmp_path / "model"), {}, "float32", gpu=device == "cuda")
        assert local.model.device.type == device
        paper = extract(lambda: local, dataset, words, with_component=False)
        forcing, shape = Forcing(local, words, Weights()), (LAYERS, 2, HEAD_DIM)
        fitted = fit(forcing, lessons, shape, tmp_path / device)
        assert np.array_equal(fit(forcing, lessons, shape, tmp_path / device), fitted)  # Resumed.
        return paper.directions, fitted, search_strengths(forcing, lessons[:1], paper).values()

    for ours, theirs in zip(calibrate("cuda"), calibrate("cpu"), strict=True):
        assert np.linalg.norm(np.subtract(ours, theirs)) < 0.01 * np.linalg.norm(theirs)
