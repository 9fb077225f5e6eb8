"""Copies and edits blocks of a paged KV cache, whatever the order of the values inside them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_pti.formula import steer

# Stores keys and values, each [rows, kv_heads, head_dim], in a layer at the given slots.
Write = Callable[[int, Tensor, Tensor, Tensor], None]

IMAGE, TEXT = 0, 1
DIGIT = 128  # bfloat16 holds whole numbers exactly only up to 256.
CHUNK = 1 << 23  # Values edited at a time, which bounds the float32 temporaries.


class Jobs(NamedTuple):
    """One entry for each block. No target is another entry's source."""

    source: np.ndarray  # int [blocks]
    target: np.ndarray  # int [blocks]; the source itself, for an edit in place
    vectors: np.ndarray  # int [blocks]; index into the directions
    text_row: np.ndarray  # int [blocks]; negative in a block without one
    image_rows: np.ndarray  # bool [blocks, block_size]
    strengths: np.ndarray  # float32 [blocks, 2 (image, text), 2 (key, value)]


class PagedCache:
    """Layers that share a block table, each a [blocks, kv_heads, block_size, 2 · head_dim] view.

    Attention backends agree on that shape, but not on what it means: on a CPU, keys are transposed
    or tiled inside a block. So the layout is learnt from the backend's own `write`.

    `directions` is float32 [files, 2 (image, text), layers, 2 (key, value), kv_heads, head_dim].
    """

    def __init__(self, layers: Sequence[Tensor], directions: Tensor, write: Write) -> None:
        self.layers = layers
        self.device, self.dtype = layers[0].device, layers[0].dtype
        self.directions = directions.to(self.device).contiguous()
        _, heads, self.block_size, width = layers[0].shape
        self.rows_shape = (2, heads, self.block_size, width // 2)
        self.kernel: Callable[[Jobs], None] | None = None

        saved = [layer[:2].clone() for layer in layers]
        self.offsets = self._probe(write)
        self.inverse = self.offsets.argsort()
        if self.device.type == "cuda" and self.holds_plain_rows():
            from vllm_pti.edit_kernel import EditKernel

            self.kernel = EditKernel(layers, self.directions)
        self._check(write)
        for layer, blocks in zip(layers, saved, strict=True):
            layer[:2] = blocks

    def edit(self, jobs: Jobs) -> None:
        """Writes each source block, steered, to its target."""
        if self.kernel:
            return self.kernel(jobs)
        columns = [torch.from_numpy(column).to(self.device) for column in jobs]
        step = max(1, CHUNK // (len(self.layers) * len(self.offsets)))
        for chunk in zip(*(column.split(step) for column in columns), strict=True):
            self._edit(*chunk)

    def _edit(self, *jobs: Tensor) -> None:
        source, target, vectors, text_row, image_rows, strengths = jobs
        blocks = torch.stack([layer.index_select(0, source) for layer in self.layers], dim=1)
        # [blocks, layers, 2, kv_heads, block_size, head_dim]
        rows = permute(blocks.flatten(2), self.offsets).unflatten(2, self.rows_shape)
        directions = self.directions[vectors]
        strengths = strengths[:, :, None, :, None, None]

        (block,) = (text_row >= 0).nonzero(as_tuple=True)
        text = (block, ..., text_row[block], slice(None))
        rows[text] = steer(rows[text], directions[block, TEXT], strengths[block, TEXT])
        per_row = strengths[:, IMAGE, ..., None] * image_rows[:, None, None, None, :, None]
        rows = steer(rows, directions[:, IMAGE, ..., None, :], per_row)

        blocks = permute(rows.flatten(2), self.inverse).view(blocks.shape)
        for layer, edited in zip(self.layers, blocks.unbind(1), strict=True):
            layer.index_copy_(0, target, edited)

    def keys(self, layer: int, blocks: Tensor) -> Tensor:
        """[kv_heads, tokens, head_dim]"""
        keys = self.layers[layer][blocks].flatten(1)[:, self.offsets.chunk(2)[0]]
        return keys.unflatten(1, self.rows_shape[1:]).transpose(0, 1).flatten(1, 2)

    def holds_plain_rows(self) -> bool:
        """Whether a row is its key and then its value, side by side, as on GPUs."""
        _, heads, block_size, dim = self.rows_shape
        plain = torch.arange(len(self.offsets), device=self.device).view(heads, block_size, 2, dim)
        strides = {layer.stride() for layer in self.layers}
        return (
            torch.equal(self.offsets, plain.permute(2, 0, 1, 3).flatten())
            and len(strides) == 1
            and self.layers[0].stride(3) == 1
        )

    def _write_block(self, write: Write, layer: int, block: int, rows: Tensor) -> None:
        keys, values = rows.to(self.dtype).transpose(1, 2).contiguous()
        slots = torch.arange(self.block_size, device=self.device) + block * self.block_size
        write(layer, keys, values, slots)

    def _probe(self, write: Write) -> Tensor:
        """Where each value of `rows_shape` lies in a flattened block."""
        codes = torch.arange(self.layers[0][0].numel(), device=self.device)
        found = torch.zeros_like(codes)
        place = 1
        while place < len(codes):
            self._write_block(write, 0, 0, (codes // place % DIGIT).view(self.rows_shape))
            found += self.layers[0][0].flatten().long() * place
            place *= DIGIT
        found, offsets = found.sort()
        if not torch.equal(found, codes):
            raise RuntimeError("The attention backend does not store keys and values as they are.")
        return offsets

    def _check(self, write: Write) -> None:
        """Editing what the backend wrote must equal having it write the edited rows."""
        random = torch.Generator().manual_seed(0)
        rows = torch.randn(len(self.layers), *self.rows_shape, generator=random)
        rows = rows.to(self.device, self.dtype)
        for layer, layer_rows in enumerate(rows):
            self._write_block(write, layer, 0, layer_rows)
        zero = np.zeros(1, np.int64)
        everywhere, strengths = np.ones((1, self.block_size), bool), np.ones((1, 2, 2), np.float32)
        self.edit(Jobs(zero, zero + 1, zero, zero - 1, everywhere, strengths))

        expected = steer(rows, self.directions[0, IMAGE, ..., None, :], rows.new_ones(1).float())
        for layer, blocks in enumerate(self.layers):
            self._write_block(write, layer, 0, expected[layer])
            if not torch.allclose(blocks[0], blocks[1], rtol=0.02, atol=0.001):
                raise RuntimeError("An edit does not survive a round trip through the KV cache.")


def permute(values: Tensor, order: Tensor) -> Tensor:
    """`values[..., order]`, by the faster operator."""
    return values.gather(-1, order.expand_as(values))
