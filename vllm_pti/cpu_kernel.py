"""The copy and the edit in one pass on a CPU, where a block's keys are transposed."""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from vllm_pti.formula import TINY
from vllm_pti.jobs import Jobs

BITS = {torch.bfloat16: torch.uint16, torch.float32: torch.uint32}  # A float32's upper ones.
ZERO, ONE, LEAST = np.float32(0), np.float32(1), np.float32(TINY)

jit = numba.njit(fastmath={"contract", "reassoc"}, error_model="numpy", cache=True)


@jit
def products(
    x: np.ndarray, d: np.ndarray, transposed: bool, xx: np.ndarray, xd: np.ndarray
) -> None:
    """Each row's, with itself and with `d`. Here and below, the inner loop follows memory."""
    if transposed:
        xx[:], xd[:] = 0, 0
        for column in range(len(d)):
            along = d[column]
            for row in range(len(xx)):
                xx[row] += x[column, row] * x[column, row]
                xd[row] += x[column, row] * along
    else:
        for row in range(len(xx)):
            square, along = ZERO, ZERO
            for column in range(len(d)):
                square += x[row, column] * x[row, column]
                along += x[row, column] * d[column]
            xx[row], xd[row] = square, along


@jit
def mix(x: np.ndarray, d: np.ndarray, transposed: bool, of_x: np.ndarray, of_d: np.ndarray) -> None:
    if transposed:
        for column in range(len(d)):
            along = d[column]
            for row in range(len(of_x)):
                x[column, row] = of_x[row] * x[column, row] + of_d[row] * along
    else:
        for row in range(len(of_x)):
            kept, added = of_x[row], of_d[row]
            for column in range(len(d)):
                x[row, column] = kept * x[row, column] + added * d[column]


@jit
def steer(
    x: np.ndarray, d: np.ndarray, transposed: bool, strengths: np.ndarray, room: np.ndarray
) -> None:
    """formula.steer, in place. A turned row is a mix of x and d, by weights from their products."""
    first, second, dd = room[0], room[1], ZERO
    products(x, d, transposed, first, second)
    for column in range(len(d)):
        dd += d[column] * d[column]
    for row in range(len(strengths)):
        xx, xd = first[row], second[row]
        step = strengths[row] * (np.sqrt(xx) + max(-xd, ZERO) / max(np.sqrt(dd), LEAST))
        # Where the step cancels the row, what is left is rounding, and is not blown up.
        turned = max(xx + step * (xd + xd + step * dd), np.float32(1e-6) * xx, LEAST)
        scale = np.sqrt(xx / turned)
        first[row] = scale if strengths[row] else ONE
        second[row] = scale * step if strengths[row] else ZERO
    mix(x, d, transposed, first, second)


@jit
def edit(layer: np.ndarray, directions: np.ndarray, jobs: Jobs) -> None:
    """`layer` is bits: [blocks, kv_heads, 2 (key, value), block_size · head_dim]."""
    shift = np.uint32(32 - np.iinfo(layer.dtype).bits)
    odd, half = np.uint32(shift > 0), np.uint32((1 << shift) - 1 >> 1)
    (_, heads, _, size), rows = layer.shape, jobs.image_rows.shape[1]
    bits, strengths = np.empty(size, np.uint32), np.empty((2, rows), np.float32)
    room = np.empty_like(strengths)
    for job, kv in np.ndindex(len(jobs.source), 2):
        x = bits.view(np.float32).reshape(rows if kv else size // rows, -1)
        for row in range(rows):
            strengths[0, row] = jobs.strengths[job, 0, kv] * jobs.image_rows[job, row]
            strengths[1, row] = jobs.strengths[job, 1, kv] * (row == jobs.text_row[job])
        for head in range(heads):
            source, target = layer[jobs.source[job], head, kv], layer[jobs.target[job], head, kv]
            for index in range(size):
                bits[index] = source[index] << shift
            for modality in (1, 0):
                if strengths[modality].any():
                    d = directions[jobs.vectors[job], modality, kv, head]
                    steer(x, d, kv == 0, strengths[modality], room)
            for index in range(size):  # To the nearest, and in a tie to the even one.
                target[index] = (
                    np.uint32(bits[index] + half + (bits[index] >> shift & odd)) >> shift
                )


class CPUKernel:
    """It compiles once for a dtype, and numba keeps that on disk."""

    @staticmethod
    def takes(layers: Sequence[Tensor], offsets: Tensor) -> bool:
        """`offsets` is [2 (key, value), kv_heads, block_size, head_dim], as probed."""
        keys, values = offsets
        in_order = torch.stack([keys.mT.flatten(1), values.flatten(1)], 1).flatten()
        return (
            layers[0].dtype in BITS
            and all(layer.is_contiguous() for layer in layers)
            and torch.equal(in_order, torch.arange(len(in_order)))
        )

    def __init__(self, layers: Sequence[Tensor], directions: Tensor) -> None:
        self.layers = [x.view(BITS[x.dtype]).view(*x.shape[:2], 2, -1).numpy() for x in layers]
        self.directions = directions.movedim(2, 0).contiguous().numpy()

    def __call__(self, jobs: Jobs) -> None:
        for layer, directions in zip(self.layers, self.directions, strict=True):
            edit(layer, directions, jobs)
