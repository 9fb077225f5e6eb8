"""glibc hands large freed tensors back to the system, and a CPU model faults them in each step."""

import ctypes
import gc

import torch

# For a process that is yet to start.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
