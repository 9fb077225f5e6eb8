"""The copy and the edit in one pass on a GPU, over every layer and request of a step."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_pti.jobs import Jobs

TILE_ROWS = 16
WARPS = 2


@triton.jit
def steer(x: tl.tensor, d: tl.tensor, strength: tl.tensor) -> tl.tensor:
    """formula.steer, for float32 x [rows, dim], d [1, dim] and strength [rows, 1]."""
    length = tl.sqrt(tl.sum(x * x, 1, keep_dims=True))
    lengths = tl.maximum(length * tl.sqrt(tl.sum(d * d, 1, keep_dims=True)), 1e-30)
    cos = tl.sum(x * d, 1, keep_dims=True) / lengths
    turned = x + length * strength * (1 + tl.maximum(-cos, 0.0)) * d
    turned *= length / tl.maximum(tl.sqrt(tl.sum(turned * turned, 1, keep_dims=True)), 1e-30)
    return tl.where(strength == 0, x, turned)


@triton.jit
def edit(
    cache: tl.tensor,
    layer_offsets: tl.tensor,
    directions: tl.tensor,
    table: tl.tensor,
    STRIDES: tl.constexpr,
    LAYERS: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    ALIGN: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    """A program takes the keys, or the values, of one head in up to TILE_ROWS rows of a block."""
    tiles: tl.constexpr = (BLOCK + TILE_ROWS - 1) // TILE_ROWS
    program = tl.program_id(0)
    kv, head, tile = program % 2, program // 2 % HEADS, program // (2 * HEADS) % tiles
    job = table + program // (2 * HEADS * tiles) * (8 + BLOCK)
    layer = tl.program_id(1)

    row = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.arange(0, TILE_DIM)[None, :]
    inside = (row < BLOCK) & (column < DIM)
    values = cache + tl.load(layer_offsets + layer) * ALIGN + head.to(tl.int64) * STRIDES[1]
    values += row * STRIDES[2] + kv * DIM + column
    x = tl.load(values + tl.load(job).to(tl.int64) * STRIDES[0], inside, other=0.0)
    x = x.to(tl.float32)

    modality: tl.constexpr = LAYERS * 2 * HEADS * DIM
    d = directions + tl.load(job + 2) * 2 * modality + ((layer * 2 + kv) * HEADS + head) * DIM
    text_row = tl.load(job + 3)
    if text_row >= 0:
        strength = tl.load(job + 6 + kv).to(tl.float32, bitcast=True)
        text = tl.load(d + modality + column, column < DIM, other=0.0)
        x = steer(x, text, tl.where(row == text_row, strength, 0.0))
    strength = tl.load(job + 4 + kv).to(tl.float32, bitcast=True)
    is_image = tl.load(job + 8 + row, row < BLOCK, other=0) != 0
    x = steer(x, tl.load(d + column, column < DIM, other=0.0), tl.where(is_image, strength, 0.0))
    # An edit can gather a row's length into one value.
    x = tl.clamp(x, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    tl.store(values + tl.load(job + 1).to(tl.int64) * STRIDES[0], x, inside)


class GPUKernel:
    """For layers with equal strides, whose rows are a key and then a value.

    Only the grid depends on the jobs, so it compiles once. It never waits for the device.
    """

    @staticmethod
    def takes(layer: Tensor) -> bool:
        """Triton converts float8 on NVIDIA's Ada and later."""
        is_recent = torch.version.cuda and torch.cuda.get_device_capability(layer.device) >= (8, 9)
        return bool(layer.itemsize > 1 or is_recent)

    def __init__(self, layers: Sequence[Tensor], directions: Tensor) -> None:
        self.cache, self.directions = layers[0], directions
        offsets = [(layer.data_ptr() - layers[0].data_ptr()) // layer.itemsize for layer in layers]
        # Told how the layers are aligned, the compiler moves 16 bytes at a time.
        align = int(np.gcd.reduce([16, *offsets]))
        self.layer_offsets = torch.tensor(offsets, device=self.cache.device) // align
        _, heads, block_size, width = self.cache.shape
        self.programs = 2 * heads * triton.cdiv(block_size, TILE_ROWS)
        self.constants = {
            "STRIDES": self.cache.stride(),
            "LAYERS": len(layers),
            "HEADS": heads,
            "BLOCK": block_size,
            "DIM": width // 2,
            "TILE_ROWS": TILE_ROWS,
            "TILE_DIM": triton.next_power_of_2(width // 2),
            "ALIGN": align,
            "LARGEST": torch.finfo(self.cache.dtype).max,
            "num_warps": WARPS,
        }

    def __call__(self, jobs: Jobs) -> None:
        # One int32 line a job: source, target, vectors, text row, four strengths, image rows.
        count, block_size = jobs.image_rows.shape
        table = torch.empty(count, 8 + block_size, dtype=torch.int32, pin_memory=self.cache.is_cuda)
        lines = table.numpy()
        lines[:, :4].T[:] = jobs[:4]
        lines[:, 4:8] = jobs.strengths.reshape(count, 4).view(np.int32)
        lines[:, 8:] = jobs.image_rows
        table = table.to(self.cache.device, non_blocking=True)
        grid = (count * self.programs, len(self.layer_offsets))
        edit[grid](self.cache, self.layer_offsets, self.directions, table, **self.constants)
