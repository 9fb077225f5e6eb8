"""Copies and edits blocks of a paged KV cache, whatever the order of the values inside them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vllm_pti.formula import steer
from vllm_pti.jobs import Jobs

# Stores float32 keys and values, each [rows, kv_heads, head_dim], in a layer at the given slots.
type Write = Callable[[int, Tensor, Tensor, Tensor], None]

IMAGE, TEXT = 0, 1
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
CHUNK = 1 << 23  # Values edited at a time, which bounds the float32 temporaries.


class PagedCache:
    """Layers that share a block table, each a [blocks, kv_heads, block_size, 2 · head_dim] view.

    Attention backends agree on that shape, but not on what it means: on a CPU, keys are transposed
    or tiled inside a block. So the layout is learnt from the backend's own `write`.

    `directions` is float32 [files, 2 (image, text), layers, 2 (key, value), kv_heads, head_dim].
    """

    def __init__(self, layers: Sequence[Tensor], directions: Tensor, write: Write) -> None:
        self.device, self.dtype = layers[0].device, layers[0].dtype
        # Values are moved as integers, since few operators take float8.
        self.layers = [layer.view(INTEGERS[layer.itemsize]) for layer in layers]
        _, heads, self.block_size, width = layers[0].shape
        self.rows_shape = (2, heads, self.block_size, width // 2)
        # One more file, for the round trip: a user's directions may be too small to show a fault.
        own = torch.randn(directions[:1].shape, generator=torch.Generator().manual_seed(1))
        self.directions = torch.cat([directions, normalize(own, dim=-1)]).to(self.device)

        # vLLM may have put memory behind no block but the first yet.
        saved = [layer[0].clone() for layer in self.layers]
        self.offsets = self._probe(write)
        self.inverse = self.offsets.argsort()
        self.kernel = self._kernel(layers)
        self._check(write)
        for layer, block in zip(self.layers, saved, strict=True):
            layer[0] = block

    def _kernel(self, layers: Sequence[Tensor]) -> Callable[[Jobs], None] | None:
        """The device's own, if it takes this cache. Torch's operators take any, in more time."""
        if self.device.type == "cuda" and self.holds_plain_rows():
            from vllm_pti.gpu_kernel import GPUKernel

            if GPUKernel.takes(layers[0]):
                return GPUKernel(layers, self.directions)
        if self.device.type == "cpu":
            from vllm_pti.cpu_kernel import CPUKernel

            if CPUKernel.takes(layers, self.offsets.view(self.rows_shape)):
                return CPUKernel(layers, self.directions)
        return None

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
        rows = rows.view(self.dtype).float()
        directions = self.directions[vectors]
        strengths = strengths[:, :, None, :, None, None]

        (block,) = (text_row >= 0).nonzero(as_tuple=True)
        text = (block, ..., text_row[block], slice(None))
        rows[text] = steer(rows[text], directions[block, TEXT], strengths[block, TEXT])
        per_row = strengths[:, IMAGE, ..., None] * image_rows[:, None, None, None, :, None]
        rows = steer(rows, directions[:, IMAGE, ..., None, :], per_row)

        largest = torch.finfo(self.dtype).max
        rows = rows.clamp_(-largest, largest).to(self.dtype).view(blocks.dtype)
        blocks = permute(rows.flatten(2), self.inverse).view(blocks.shape)
        for layer, edited in zip(self.layers, blocks.unbind(1), strict=True):
            layer.index_copy_(0, target, edited)

    def read(self, layer: int, blocks: Tensor) -> Tensor:
        """Float32 [2 (key, value), kv_heads, tokens, head_dim], without the backend's scales."""
        rows = permute(self.layers[layer][blocks].flatten(1), self.offsets).view(self.dtype)
        return rows.float().unflatten(1, self.rows_shape).movedim(0, 2).flatten(2, 3)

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

    def _stored(self, write: Write, layer: int, rows: Tensor) -> Tensor:
        """The first block, flat and in float32, once the backend has written `rows` to it."""
        keys, values = rows.transpose(1, 2).contiguous()
        write(layer, keys, values, torch.arange(self.block_size, device=self.device))
        return self._first_block(layer)

    def _first_block(self, layer: int) -> Tensor:
        return self.layers[layer][0].flatten().view(self.dtype).to(torch.float32, copy=True)

    def _probe(self, write: Write) -> Tensor:
        """Where each value of `rows_shape` lies in a flattened block.

        Each index is spelt out in signs, which survive any dtype and any scale.
        """
        codes = torch.arange(self.layers[0][0].numel(), device=self.device)
        found = torch.zeros_like(codes)
        for bit in range((len(codes) - 1).bit_length()):
            signs = (codes >> bit & 1).view(self.rows_shape) * 2.0 - 1
            found += (self._stored(write, 0, signs) > 0).long() << bit
        found, offsets = found.sort()
        if not torch.equal(found, codes):
            raise RuntimeError("The attention backend does not store keys and values as they are.")
        return offsets

    def _check(self, write: Write) -> None:
        """Editing what the backend wrote must equal having it write the edited rows."""
        random = torch.Generator().manual_seed(0)
        rows = torch.randn(len(self.layers), *self.rows_shape, generator=random).to(self.device)
        for layer, layer_rows in enumerate(rows):
            self._stored(write, layer, layer_rows)
        zero, file = np.zeros(1, np.int64), len(self.directions) - 1
        everywhere, strengths = np.ones((1, self.block_size), bool), np.ones((1, 2, 2), np.float32)
        self.edit(Jobs(zero, zero, zero + file, zero - 1, everywhere, strengths))

        edited = [self._first_block(layer) for layer in range(len(rows))]
        turned = steer(rows, self.directions[file, IMAGE, ..., None, :], rows.new_ones(1))
        for layer, block in enumerate(edited):
            expected = self._stored(write, layer, turned[layer])
            share = ((block - expected).norm() / expected.norm()).item()
            if not share < 0.02 + torch.finfo(self.dtype).eps:
                raise RuntimeError("An edit does not survive a round trip through the KV cache.")


def permute(values: Tensor, order: Tensor) -> Tensor:
    """`values[..., order]`, by the faster operator."""
    return values.gather(-1, order.expand_as(values))
