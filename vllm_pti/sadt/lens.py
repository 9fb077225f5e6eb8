"""The two things that SADT reads from a model."""

import torch
from torch import Tensor


def attention(
    queries: Tensor,
    keys: Tensor,
    positions: Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """The mean over heads, [queries, tokens].

    `queries` is [queries, heads, head_dim], at `positions`. `keys` is [kv_heads, tokens, head_dim].
    """
    grouped = queries.float().unflatten(1, (len(keys), -1))
    scores = scale * torch.einsum("qkgd,ktd->kgqt", grouped, keys.float())
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    back = positions[:, None] - torch.arange(keys.shape[1], device=keys.device)
    hidden = (back < 0) | (back >= (window or keys.shape[1]))
    return scores.masked_fill(hidden, -torch.inf).softmax(-1).mean((0, 1))


def lens(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of `logits`, its likeliest token, and the log-probabilities of `tokens`."""
    logprobs = logits.log_softmax(-1, torch.float32)
    return logprobs.argmax(-1), logprobs[:, tokens]
