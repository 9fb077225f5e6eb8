"""Times the copy and edit of images in a paged KV cache. It needs torch, and Triton or numba.

    python -m benchmarks.edit

The cache holds random values, in vLLM's default layout for the device. A GPU is timed by events,
with its queue kept full, and compared with a plain copy of as many bytes.
"""

import statistics
import time
from copy import copy as copy_of
from functools import partial

import numpy as np
import torch

from tests.layouts import cpu_cache, gpu_cache
from vllm_pti.formula import steer
from vllm_pti.jobs import Jobs
from vllm_pti.paged_cache import PagedCache

GPU = torch.cuda.is_available()
# (layers, KV heads, head size, rows an image, dtype)
MODELS = {
    "SmolVLM-256M": (30, 3, 64, 64, torch.bfloat16),
    "LLaVA-1.5-7B": (32, 32, 128, 576, torch.float16),
    "LLaVA-1.5-7B, float8": (32, 32, 128, 576, torch.float8_e4m3fn),
    "Qwen2.5-VL-7B": (28, 4, 128, 1024, torch.bfloat16),
}


def image_jobs(images: int, rows: int, block_size: int, files: int = 1) -> Jobs:
    """Each image starts five rows into a block, and the text row follows it."""
    blocks = (5 + rows) // block_size + 1
    positions = np.arange(blocks * block_size).reshape(blocks, block_size)
    text_row = np.r_[np.full(blocks - 1, -1), block_size - 1]
    source, target = np.random.default_rng(0).permutation(2 * images * blocks).reshape(2, -1)
    return Jobs(
        source,
        target,
        vectors=np.arange(images).repeat(blocks) % files,
        text_row=np.tile(text_row, images),
        image_rows=np.tile((positions >= 5) & (positions < 5 + rows), (images, 1)),
        strengths=np.full((images * blocks, 2, 2), 0.3, np.float32),
    )


def milliseconds(run, repeats: int = 20) -> tuple[float, float]:
    """Medians of the device's and the host's time."""
    run()
    host, events = [], []
    if GPU:
        torch.cuda._sleep(100_000_000)
    for _ in range(repeats):
        if GPU:
            events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            events[-1][0].record()
        started = time.perf_counter()
        run()
        host.append(1000 * (time.perf_counter() - started))
        if GPU:
            events[-1][1].record()
    if GPU:
        torch.cuda.synchronize()
    device = [start.elapsed_time(end) for start, end in events]
    return statistics.median(device or host), statistics.median(host)


@torch.compile(dynamic=True)
def compiled(cache, source, target, directions, strengths):
    """The image's edit alone, of [layers, blocks, heads, rows, 2 (key, value), head size]."""
    cache[:, target] = steer(cache[:, source].float(), directions, strengths).to(cache.dtype)


def compiled_edit(cache: PagedCache, views, jobs: Jobs):
    """With its jobs on the device already, which flatters it."""
    strengths = jobs.strengths[:, None, None, 0] * jobs.image_rows[:, None, :, None]
    source, target, strengths = (torch.tensor(x).cuda() for x in (*jobs[:2], strengths[..., None]))
    directions = cache.directions[0, 0].transpose(1, 2)[:, None, :, None]
    whole = torch.stack(views).unflatten(-1, (2, -1))
    return partial(compiled, whole, source, target, directions, strengths)


def measure(model: str, images: int, files: int) -> None:
    layers, heads, dim, rows, dtype = MODELS[model]
    block_size = 16 if GPU else 32
    jobs = image_jobs(images, rows, block_size, files)
    shape = (layers, 2 * len(jobs.source), heads, block_size, dim, dtype)
    views, write = gpu_cache("LBNHC", *shape, "cuda") if GPU else cpu_cache(*shape)
    cache = PagedCache(views, torch.randn(files, 2, layers, 2, heads, dim) / dim**0.5, write)
    source = torch.stack([view[: len(jobs.source)] for view in views])
    target = torch.empty_like(source)
    copy, _ = milliseconds(lambda: target.copy_(source))

    by_operators = copy_of(cache)
    by_operators.kernel = None
    paths = {"kernel": partial(cache.edit, jobs)} if cache.kernel else {}
    paths["torch"] = partial(by_operators.edit, jobs)
    if GPU and files == 1:
        torch.compiler.reset()
        paths["torch.compile"] = compiled_edit(cache, views, jobs)
    for path, run in paths.items():
        device, host = milliseconds(run)
        print(
            f"| {model} | {images} | {files} | {path} | {device:.3f} | {host:.3f} | {copy:.3f} "
            f"| {2 * source.nbytes / copy / 1e6:.0f} | {copy / device:.0%} |"
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    print("| model | images | files | path | ms | host ms | copy ms | copy GB/s | of copy speed |")
    for model in MODELS if GPU else ["SmolVLM-256M"]:
        for images, files in [(1, 1), (10, 1), (10, 10)]:
            measure(model, images, files)
