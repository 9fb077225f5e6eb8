"""An attention function for transformers that gives its weights, and is quick on a CPU.

There, PyTorch's fused kernel takes twice as long over a forward and backward pass of bfloat16.
"""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

GROUPED = "grouped"


def grouped(
    _: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The query heads that share a KV head go through one product, so no key is copied."""
    batch, heads, tokens, _ = query.shape
    groups = batch, key.shape[1], heads // key.shape[1] * tokens, -1
    scores = (query * scaling).reshape(groups) @ key.mT
    weights = (scores.view(batch, heads, tokens, -1) + mask).softmax(-1)
    output = (weights.view(groups) @ value).view(batch, heads, tokens, -1)
    return output.transpose(1, 2).contiguous(), weights


AttentionInterface.register(GROUPED, grouped)
AttentionMaskInterface.register(GROUPED, eager_mask)
