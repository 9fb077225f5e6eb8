"""Times the copy and edit of images in a paged KV cache. It needs torch, and Triton or numba.

    python -m benchmarks.edit

The cache holds random values, in vLLM's default layout for the device. A GPU is timed by events,
with its queue kept full, and compared with a plain copy of as many bytes.
"""

import statistics
import time

import numpy as np
import torch

from tests.layouts import cpu_cache, gpu_cache
from vllm_pti.paged_cache import Jobs, PagedCache

GPU = torch.cuda.is_available()
# (layers, KV heads, head size, rows an image, dtype)
MODELS = {
    "SmolVLM-256M": (30, 3, 64, 64, torch.bfloat16),
    "LLaVA-1.5-7B": (32, 32, 128, 576, torch.float16),
    "Qwen2.5-VL-7B": (28, 4, 128, 1024, torch.bfloat16),
}


def image_jobs(images: int, rows: int, block_size: int) -> Jobs:
    """Each image starts five rows into a block, and the text row follows it."""
    blocks = (5 + rows) // block_size + 1
    positions = np.arange(blocks * block_size).reshape(blocks, block_size)
    text_row = np.r_[np.full(blocks - 1, -1), block_size - 1]
    source, target = np.random.default_rng(0).permutation(2 * images * blocks).reshape(2, -1)
    return Jobs(
        source,
        target,
        vectors=np.zeros(images * blocks, np.int64),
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


def measure(model: str, images: int) -> None:
    layers, heads, dim, rows, dtype = MODELS[model]
    block_size = 16 if GPU else 32
    jobs = image_jobs(images, rows, block_size)
    shape = (layers, 2 * len(jobs.source), heads, block_size, dim, dtype)
    views, write = gpu_cache("LBNHC", *shape, "cuda") if GPU else cpu_cache(*shape)
    cache = PagedCache(views, torch.randn(1, 2, layers, 2, heads, dim) / dim**0.5, write)
    source = torch.stack([view[: len(jobs.source)] for view in views])
    target = torch.empty_like(source)
    copy, _ = milliseconds(lambda: target.copy_(source))

    for path in ("kernel", "torch") if cache.kernel else ("torch",):
        if path == "torch":
            cache.kernel = None
        device, host = milliseconds(lambda: cache.edit(jobs))
        if cache.kernel and GPU:
            torch.cuda.set_sync_debug_mode("error")
            cache.edit(jobs)
            torch.cuda.set_sync_debug_mode("default")
        print(
            f"| {model} | {images} | {path} | {device:.3f} | {host:.3f} | {copy:.3f} "
            f"| {2 * source.nbytes / copy / 1e6:.0f} | {copy / device:.0%} |"
        )


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if GPU else f"CPU, {torch.get_num_threads()} threads")
    print("| model | images | path | ms | host ms | copy ms | copy GB/s | of copy speed |")
    for model in MODELS if GPU else ["SmolVLM-256M"]:
        for images in (1, 10):
            measure(model, images)
