"""What an edit must do in any cache. It needs torch alone, and uses a GPU where there is one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from reference import turn

from vllm_pti.jobs import Jobs
from vllm_pti.paged_cache import PagedCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_KERNEL = DEVICE == "cuda" or "TRITON_INTERPRET" in os.environ
LAYERS, BLOCKS, HEADS = 2, 8, 3
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE |= {torch.float8_e4m3fn: 0.2, torch.float8_e5m2: 0.3}


def convert(bits, source, target, rounding):
    """For Triton's interpreter, whose own conversion drops the carry when it rounds up."""
    dtypes = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    dtypes |= {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    values = torch.frombuffer(bytearray(bits.tobytes()), dtype=dtypes[source.name])
    converted = values.to(dtypes[target.name]).view(torch.uint8).numpy()
    return converted.view(f"uint{target.primitive_bitwidth}").reshape(bits.shape)


def opened(layers, directions, write, use_kernel):
    cache = PagedCache(layers, directions, write)
    if not use_kernel:
        cache.kernel = None
    elif not cache.kernel:
        from triton.runtime import interpreter

        from vllm_pti.gpu_kernel import GPUKernel

        if DEVICE == "cuda" and not GPUKernel.takes(layers[0]):
            pytest.skip("the kernel does not take this dtype on this GPU")
        assert HAS_KERNEL and DEVICE == "cpu"  # So the GPU's kernel is interpreted.
        interpreter._convert_float = convert
        cache.kernel = GPUKernel(layers, cache.directions)
    return cache


def check_edit(layers, write, use_kernel=False):
    """Random jobs give the reference's rows, and leave every other value's bits alone."""
    _, _, block_size, width = layers[0].shape
    dtype, device, rng = layers[0].dtype, layers[0].device, np.random.default_rng(block_size)
    torch.manual_seed(block_size)
    rows = torch.randn(LAYERS, 2, BLOCKS * block_size, HEADS, width // 2).to(dtype).float()
    rows[:, :, 2 * block_size] = 0

    def contents():
        return torch.stack([layer.float() for layer in layers])

    def store():
        for layer, (keys, values) in enumerate(rows.to(device)):
            write(layer, keys, values, torch.arange(len(keys), device=device))
        return contents()

    before = store()
    directions = torch.randn(2, 2, LAYERS, 2, HEADS, width // 2) / width**0.5
    directions[1, 0, 0, 0, 0] = 0
    cache = opened(layers, directions, write, use_kernel)
    assert torch.equal(contents(), before)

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
    actual = contents()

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
    assert (actual - expected).norm() < TOLERANCE[dtype] / 4 * expected.norm()
    assert torch.equal(actual[:, [0, 2, 4, 7]], before[:, [0, 2, 4, 7]])
    assert not torch.equal(actual[:, 3], before[:, 3])


def run_interpreted(*args, env=None):
    """Triton reads its setting as it is imported, so these tests need a process of their own."""
    env = os.environ | {"TRITON_INTERPRET": "1"} | (env or {})
    command = [sys.executable, "-m", "pytest", "-q", *args]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
