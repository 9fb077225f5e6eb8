"""When glibc's allocator hands freed memory back to the system."""

import ctypes
import gc
import os
import time
from threading import Thread

import torch

# Or a CPU model faults its large tensors in at each step. For a process that is yet to start.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
TRIM_SECONDS = 60


def keep_freed_memory() -> None:
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)


def trim_regularly() -> None:
    """A CPU model's aligned tensors leave holes in the heap, which grows by megabytes a minute."""

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            ctypes.CDLL(None).malloc_trim(0)

    if "MALLOC_TRIM_THRESHOLD_" not in os.environ:  # The operator's own choice.
        Thread(target=trim, daemon=True).start()
