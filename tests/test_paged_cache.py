"""The formula and the cache edit. These need torch alone, and use a GPU where there is one."""

import numpy as np
import pytest
import torch
from edit_checks import (
    BLOCKS,
    DEVICE,
    HAS_KERNEL,
    HEADS,
    LAYERS,
    TOLERANCE,
    check_edit,
    opened,
    run_interpreted,
)
from layouts import GPU_ORDERS, cpu_cache, gpu_cache
from reference import turn

from vllm_pti import paged_cache
from vllm_pti.formula import steer
from vllm_pti.jobs import Jobs
from vllm_pti.paged_cache import PagedCache

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("seed", range(5))
def test_formula_is_the_papers_and_keeps_each_rows_length(seed):
    torch.manual_seed(seed)
    x = torch.randn(50, 16) * torch.logspace(-6, 6, 50)[:, None]
    d, strength = torch.randn(50, 16) * torch.rand(50, 1), torch.randn(50, 1) * 3
    steered = steer(x, d, strength)
    expected = torch.stack(list(map(turn, x, d, strength.flatten().tolist(), strict=True)))
    lengths = x.norm(dim=-1, keepdim=True)
    torch.testing.assert_close(steered / lengths, expected / lengths, atol=1e-5, rtol=0)
    torch.testing.assert_close(steered.norm(dim=-1, keepdim=True), lengths, atol=0, rtol=1e-5)


def test_a_row_that_points_away_is_pushed_harder():
    # cos = -0.6, so the step is 0.5 · 1.6, and (0.8, -0.6) becomes (0.8, 0.2).
    steered = steer(torch.tensor([4.0, -3.0]), torch.tensor([0.0, 1.0]), torch.tensor([0.5]))
    torch.testing.assert_close(steered, 5 * torch.tensor([0.8, 0.2]) / 0.68**0.5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_change_nothing(dtype):
    x, d, one = torch.randn(9, 16).to(dtype), torch.randn(16), torch.ones(1)
    assert torch.equal(steer(x, d, 0 * one), x)
    assert not steer(0 * x, d, one).any()
    torch.testing.assert_close(steer(x, 0 * d, one), x)


def test_a_step_that_cancels_the_row_stays_finite():
    x = torch.tensor([2.0, 0.0])
    assert steer(x, -x / 2, torch.tensor([0.5])).isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_edit_in_the_cpu_layout(dtype):
    check_edit(*cpu_cache(LAYERS, BLOCKS, HEADS, 32, 16, dtype))


@pytest.mark.parametrize("block_size, dim", [(8, 64), (48, 80), (32, 128)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernel(block_size, dim, dtype):
    check_edit(*cpu_cache(LAYERS, BLOCKS, HEADS, block_size, dim, dtype), use_kernel=True)


def test_the_cpu_kernel_rounds_as_torch_does_and_keeps_the_bits_of_other_rows():
    layers, write = cpu_cache(LAYERS, BLOCKS, HEADS, 32, 64, torch.bfloat16)
    write(0, *torch.full((2, 1, HEADS, 64), torch.nan), torch.tensor([32 + 31]))
    cache = PagedCache(layers, torch.randn(1, 2, LAYERS, 2, HEADS, 64) / 8, write)
    rows, strengths = np.arange(32)[None] < 16, np.full((1, 2, 2), 0.4, np.float32)
    for target in (2, 3):
        cache.edit(Jobs(*np.array([[1], [target], [0], [3]]), rows, strengths))
        cache.kernel = None
    source, ours, theirs = (cache.read(0, torch.tensor([block])) for block in (1, 2, 3))
    torch.testing.assert_close(ours[:, :, 16:], source[:, :, 16:], atol=0, rtol=0, equal_nan=True)
    unrounded = torch.arange(16) != 3  # The kernel does not round between a row's two edits.
    assert (ours == theirs)[:, :, :16][:, :, unrounded].float().mean() > 0.999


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
    @pytest.mark.parametrize("dtype", TOLERANCE)
    def test_kernel_in_each_shape(block_size, dim, dtype):
        check_edit(*gpu_cache("LBNHC", LAYERS, BLOCKS, HEADS, block_size, dim, dtype, DEVICE), True)

    @pytest.mark.parametrize("use_kernel", [True, False])
    def test_kernel_in_each_case_of_overflow(use_kernel):
        """Two values of 60,000 are turned into one, which float16 cannot hold."""
        layers, write = gpu_cache("LBNHC", 1, 2, 1, 16, 16, torch.float16, DEVICE)
        layers[0][1] = 60_000 * (torch.arange(32, device=DEVICE) % 16 < 2)
        cache = opened(layers, torch.eye(16)[0].expand(1, 2, 1, 2, 1, 16), write, use_kernel)
        rows, strengths = np.ones((1, 16), bool), np.full((1, 2, 2), 4, np.float32)
        cache.edit(Jobs(*np.array([[1], [1], [0], [-1]]), rows, strengths))
        assert (layers[0][1, ..., ::16] == torch.finfo(torch.float16).max).all()

else:

    def test_gpu_kernel_under_tritons_interpreter():
        run_interpreted(__file__, "-k", "kernel_in_each")


@pytest.mark.parametrize(
    "change, cause",
    [(torch.abs, "does not store keys and values as they are"), (torch.tanh, "round trip")],
)
def test_a_backend_that_changes_what_it_stores_is_refused(change, cause):
    layers, write = cpu_cache(LAYERS, BLOCKS, HEADS, 16, 16, torch.float32)
    directions = torch.ones(1, 2, LAYERS, 2, HEADS, 16)
    with pytest.raises(RuntimeError, match=cause):
        PagedCache(layers, directions, lambda at, k, v, slots: write(at, change(k), v, slots))


def test_a_layer_with_another_layout_fails_the_round_trip():
    layers, write = cpu_cache(LAYERS, BLOCKS, HEADS, 16, 16, torch.float32)

    def swapped_in_second_layer(layer, keys, values, slots):
        write(layer, *((values, keys) if layer else (keys, values)), slots)

    with pytest.raises(RuntimeError, match="round trip"):
        PagedCache(layers, torch.randn(1, 2, LAYERS, 2, HEADS, 16), swapped_in_second_layer)
