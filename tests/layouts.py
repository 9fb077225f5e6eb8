"""KV caches laid out as attention backends lay them out, with no need for vLLM."""

import torch

GPU_ORDERS = ["LBNHC", "LBHNC", "LHBNC", "BLNHC", "BLHNC", "BHLNC"]


def gpu_cache(order, layers, blocks, heads, block_size, dim, dtype, device):
    """Random layers that are strided views of one buffer, in the dimension order `order`."""
    sizes = dict(zip("LBHNC", (layers, blocks, heads, block_size, 2 * dim), strict=True))
    buffer = torch.randn([sizes[name] for name in order], device=device).to(dtype)
    views = list(buffer.permute([order.index(name) for name in "LBHNC"]))

    def write(layer, keys, values, slots):
        rows = torch.cat([keys, values], -1).to(dtype)
        views[layer][slots // block_size, :, slots % block_size] = rows

    return views, write


def cpu_cache(layers, blocks, heads, block_size, dim, dtype):
    """The first half of a head's block is its keys, transposed. The second half is its values."""
    views = list(torch.randn(layers, blocks, heads, block_size, 2 * dim, dtype=dtype))

    def write(layer, keys, values, slots):
        halves = views[layer].view(blocks, heads, 2, block_size * dim)
        block, row = slots // block_size, slots % block_size
        halves[:, :, 0].view(blocks, heads, dim, block_size)[block, :, :, row] = keys.to(dtype)
        halves[:, :, 1].view(blocks, heads, block_size, dim)[block, :, row] = values.to(dtype)

    return views, write
