"""One rank's share of the KV cache: its layers and its heads."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from vllm_pti.engine.edits import Edit, kernel_blocks
from vllm_pti.engine.names import require
from vllm_pti.errors import PTIError
from vllm_pti.paged_cache import PagedCache

# vLLM holds these as bytes. The edit needs no scale: a scaled row turns as the row itself does.
FP8 = dict.fromkeys(["fp8", "fp8_e4m3"], current_platform.fp8_dtype())
FP8["fp8_e5m2"] = torch.float8_e5m2


class Group(NamedTuple):
    """This rank's share of a KV cache group."""

    names: list[str]
    block_size: int  # The scheduler's.
    cache: PagedCache


def own_heads(config: VllmConfig) -> slice:
    """Ranks split the KV heads between them, or replicate them if there are too few."""
    model, parallel = config.model_config, config.parallel_config
    rank, ranks = get_tensor_model_parallel_rank(), parallel.tensor_parallel_size
    first = rank * model.get_total_num_kv_heads() // ranks
    return slice(first, first + model.get_num_kv_heads(parallel))


def stored(layer: Any) -> Tensor:
    return layer.kv_cache.view(FP8.get(layer.kv_cache_dtype, layer.kv_cache.dtype))


def open_cache(config: VllmConfig, names: list[str], files: np.ndarray) -> PagedCache:
    """`files` is [files, 4, layers, kv_heads, head_dim], for the whole model."""
    layers = [config.compilation_config.static_forward_context[name] for name in names]
    mine = files[:, :, list(map(extract_layer_index, names)), own_heads(config)]
    heads, dim = mine.shape[-2:]
    for name, layer in zip(names, layers, strict=True):
        require("attention layer", layer)
        if layer.kv_sharing_target_layer_name:
            raise PTIError(f"vllm-pti does not work with {name}, which shares its KV cache.")
        cache = stored(layer)
        if (
            layer.attn_backend.forward_includes_kv_cache_update
            or cache.shape[1::2] != (heads, 2 * dim)
            or not cache.is_floating_point()
            or cache.dtype != stored(layers[0]).dtype
        ):
            raise PTIError(
                f"vllm-pti cannot edit {name}'s cache of shape {list(cache.shape)}, with "
                f"--kv-cache-dtype {layer.kv_cache_dtype} and "
                f"--attention-backend {layer.attn_backend.get_name()}."
            )

    def write(index: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        layer, dtype = layers[index], config.model_config.dtype
        layer.impl.do_kv_cache_update(
            layer, keys.to(dtype), values.to(dtype), layer.kv_cache, slots
        )

    directions = torch.from_numpy(mine).unflatten(1, (2, 2)).transpose(2, 3)
    return PagedCache(list(map(stored, layers)), directions, write)


@torch.inference_mode()
def edited_rows(config: VllmConfig, groups: Mapping[int, Group], edit: Edit) -> bytes:
    """By "layer.head", [2 (key, value), N-1, head_dim]. Rows behind a sliding window are NaN."""
    rows = {}
    for index, (names, block_size, cache) in groups.items():
        table = np.array(edit.block_ids[index])
        blocks = torch.from_numpy(kernel_blocks(table, block_size // cache.block_size))
        for place, name in enumerate(names):
            layer = cache.read(place, blocks).cpu()
            layer[:, :, torch.from_numpy(table == 0).repeat_interleave(block_size)] = torch.nan
            for head, pair in enumerate(layer.unbind(1), own_heads(config).start):
                rows[f"{extract_layer_index(name)}.{head}"] = pair[:, : edit.plan.boundary].clone()
    return save({name: pair.contiguous() for name, pair in rows.items()})
