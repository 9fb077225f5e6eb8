"""The formula and the cache edit. These need torch alone, and use a GPU where there is one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from layouts import GPU_ORDERS, cpu_cache, gpu_cache
from reference import turn

from vllm_pti import paged_cache
from vllm_pti.formula import steer
from vllm_pti.paged_cache import Jobs, PagedCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_KERNEL = DEVICE == "cuda" or "TRITON_INTERPRET" in os.environ
LAYERS, BLOCKS, HEADS = 2, 8, 3
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.mark.parametrize("seed", range(5))
def test_formula_is_the_papers_and_keeps_each_rows_length(seed):
    torch.manual_seed(seed)
    x = torch.randn(50, 16) * torch.logspace(-6, 6, 50)[:, None]
    d, strength = torch.randn(50, 16) * torch.rand(50, 1), torch.randn(50, 1) * 3
    steered = steer(x, d, strength)
    expected = torch.stack(list(map(turn, x, d, strength.flatten().tolist())))
    lengths = x.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(steered / lengths, expected / lengths, atol=1e-5, rtol=0)
    torch.testing.assert_close(steered.norm(dim=-1, keepdim=True), lengths, atol=0, rtol=1e-5)


def test_a_row_that_points_away_is_pushed_harder():
    # cos = -0.6, so the step is 0.5 · 1.6, and (0.8, -0.6) becomes (0.8, 0.2).
    steered = steer(torch.tensor([4.0, -3.0]), torch.tensor([0.0, 1.0]), torch.tensor([0.5]))
    torch.testing.assert_close(steered, 5 * torch.tensor([0.8, 0.2]) / 0.68**0.5)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_zeros_change_nothing(dtype):
    x, d, one = torch.randn(9, 16).to(dtype), torch.randn(16), torch.ones(1)
    assert torch.equal(steer(x, d, 0 * one), x)
    assert not steer(0 * x, d, one).any()
    torch.testing.assert_close(steer(x, 0 * d, one), x)


def test_a_step_that_cancels_the_row_stays_finite():
    x = torch.tensor([2.0, 0.0])
    assert steer(x, -x / 2, torch.tensor([0.5])).isfinite().all()


def check_edit(layers, write, use_kernel=False):
    """Random jobs give the reference's rows, and leave every other value's bits alone."""
    _, _, block_size, width = layers[0].shape
    dtype, device, rng = layers[0].dtype, layers[0].device, np.random.default_rng(block_size)
    torch.manual_seed(block_size)
    rows = torch.randn(LAYERS, 2, BLOCKS * block_size, HEADS, width // 2).to(dtype)
    rows[:, :, 2 * block_size] = 0

    def store():
        for layer, (keys, values) in enumerate(rows.to(device)):
            write(layer, keys, values, torch.arange(len(keys), device=device))
        return torch.stack(layers)

    before = store()
    directions = torch.randn(2, 2, LAYERS, 2, HEADS, width // 2) / width**0.5
    directions[1, 0, 0, 0, 0] = 0
    cache = PagedCache(layers, directions, write)
    assert torch.equal(torch.stack(layers), before)
    cache.kernel = None
    if use_kernel:
        from vllm_pti.edit_kernel import EditKernel

        cache.kernel = EditKernel(layers, cache.directions)

    jobs = Jobs(
        source=np.array([2, 2, 3, 7]),
        target=np.array([5, 6, 3, 1]),
        vectors=np.array([0, 1, 1, 0]),
        text_row=np.array([-1, block_size - 1, 0, 3]),
        image_rows=rng.random((4, block_size)) < 0.7,
        strengths=rng.uniform(-1, 1, (4, 2, 2)).astype(np.float32),
    )
    jobs.image_rows[:, 0], jobs.image_rows[3, 3], jobs.strengths[0, 0, 1] = True, False, 0
    cache.edit(jobs)
    actual = torch.stack(layers)

    rows_before = rows.clone()
    for source, target, file, text_row, image_rows, strengths in zip(*jobs, strict=True):
        for layer, kv, row, head in np.ndindex(LAYERS, 2, block_size, HEADS):
            x = rows_before[layer, kv, source * block_size + row, head]
            for modality, applies in ((1, row == text_row), (0, image_rows[row])):
                strength = float(strengths[modality, kv]) if applies else 0
                x = turn(x, directions[file, modality, layer, kv, head], strength)
            rows[layer, kv, target * block_size + row, head] = x
    expected = store()
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    assert torch.equal(actual[:, [0, 2, 4, 7]], before[:, [0, 2, 4, 7]])
    assert not torch.equal(actual[:, 3], before[:, 3])


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_edit_in_the_cpu_layout(dtype):
    check_edit(*cpu_cache(LAYERS, BLOCKS, HEADS, 32, 16, dtype))


def test_edit_in_several_chunks(monkeypatch):
    monkeypatch.setattr(paged_cache, "CHUNK", 1)
    check_edit(*cpu_cache(LAYERS, BLOCKS, HEADS, 16, 16, torch.float32))


@pytest.mark.parametrize("order", GPU_ORDERS)
def test_edit_in_each_gpu_layout(order):
    check_edit(*gpu_cache(order, LAYERS, BLOCKS, HEADS, 16, 32, torch.float32, DEVICE))


if HAS_KERNEL:

    @pytest.mark.parametrize("order", GPU_ORDERS)
    def test_kernel_in_each_gpu_layout(order):
        check_edit(*gpu_cache(order, LAYERS, BLOCKS, HEADS, 16, 32, torch.float32, DEVICE), True)

    @pytest.mark.parametrize("block_size, dim", [(8, 64), (48, 80), (32, 128)])
    # Triton's interpreter has no bfloat16.
    @pytest.mark.parametrize("dtype", list(TOLERANCE)[: 3 if DEVICE == "cuda" else 2])
    def test_kernel_in_each_shape(block_size, dim, dtype):
        check_edit(*gpu_cache("LBNHC", LAYERS, BLOCKS, HEADS, block_size, dim, dtype, DEVICE), True)

else:

    def test_gpu_kernel_under_tritons_interpreter():
        command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "kernel_in_each"]
        env = os.environ | {"TRITON_INTERPRET": "1"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


def test_a_backend_that_rescales_what_it_stores_is_refused():
    layers, write = cpu_cache(LAYERS, BLOCKS, HEADS, 16, 16, torch.float32)
    directions = torch.ones(1, 2, LAYERS, 2, HEADS, 16)
    with pytest.raises(RuntimeError, match="does not store keys and values as they are"):
        PagedCache(layers, directions, lambda layer, k, v, slots: write(layer, k / 2, v, slots))


def test_a_layer_with_another_layout_fails_the_round_trip():
    layers, write = cpu_cache(LAYERS, BLOCKS, HEADS, 16, 16, torch.float32)

    def swapped_in_second_layer(layer, keys, values, slots):
        write(layer, *((values, keys) if layer else (keys, values)), slots)

    with pytest.raises(RuntimeError, match="round trip"):
        PagedCache(layers, torch.randn(1, 2, LAYERS, 2, HEADS, 16), swapped_in_second_layer)
