"""Finds the parts of a language model that are tapped, by their roles and not by its family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from vllm_pti.engine.layers import Group
from vllm_pti.paged_cache import PagedCache


class Layer(NamedTuple):
    attention: Any
    group: int
    block_size: int
    cache: PagedCache
    place: int  # Among that cache's layers.

    def keys(self, blocks: Tensor) -> Tensor:
        """Float32 [kv_heads, tokens, head_dim]"""
        keys = self.cache.read(self.place, blocks)[0]
        is_scaled = self.cache.dtype.itemsize == 1
        return keys * self.attention._k_scale.view(-1, 1, 1) if is_scaled else keys


class Decoder:
    """It has the layers of this pipeline stage only, and only the last stage has `logits`."""

    def __init__(self, model: Any, groups: Mapping[int, Group]) -> None:
        found = {m.layer_name: (p, m) for p, m in model.named_modules() if isinstance(m, Attention)}
        self.layers = {
            extract_layer_index(name): Layer(found[name][1], index, block_size, cache, place)
            for index, (names, block_size, cache) in groups.items()
            for place, name in enumerate(names)
        }
        self.first = self.layers[min(self.layers)]
        path, _ = found[self.first.attention.layer_name]
        self.module = model.get_submodule(path.rpartition(".layers.")[0])
        self.depth = len(self.module.layers)
        # Each is called with the two halves of the residual stream, or with all of it.
        self.norms = {index: self.module.layers[index].input_layernorm for index in self.layers}
        self.is_last: bool = get_pp_group().is_last_rank
        if self.is_last:
            self.norms[self.depth] = self.module.norm
            (owner,) = (m for m in model.modules() if hasattr(m, "lm_head"))
            # Under LoRA, their wrappers take only the rows that the step samples.
            parts = owner.logits_processor, owner.lm_head
            self.processor, self.head = (getattr(part, "base_layer", part) for part in parts)

    def logits(self, hidden: Tensor, norm: bool) -> Tensor:
        """Every tensor-parallel rank must call this alike. `forward` skips the norm's hooks."""
        hidden = hidden.to(self.first.cache.device)
        return self.processor(self.head, self.module.norm.forward(hidden) if norm else hidden)


def residual(stream: tuple[Tensor, ...], rows: Tensor) -> Tensor:
    """The transformers backend has a batch of one."""
    return torch.stack([half.flatten(0, -2)[rows] for half in stream]).sum(0)
