"""PTI's edit of cached rows."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

TINY = 1e-30


def steer(x: Tensor, d: Tensor, strength: Tensor) -> Tensor:
    """Turns each row of `x` towards `d` and keeps its length, in float32:

        u  = x / |x|
        x' = |x| · normalize(u + λ · (1 + max(0, -cos(u, d))) · d)

    `x` and `d` are [..., head_dim] and `strength` (λ) is [..., 1]; they broadcast. The length of
    `d` is that head's gain. A row keeps its bits where λ is zero, and a zero row stays zero.
    """
    rows = x.float()
    length = vector_norm(rows, dim=-1, keepdim=True)
    lengths = (length * vector_norm(d, dim=-1, keepdim=True)).clamp_min(TINY)
    cos = (rows * d).sum(-1, keepdim=True) / lengths
    turned = torch.addcmul(rows, length * strength * (1 + torch.relu(-cos)), d)  # |x| · (u + ...)
    turned = turned * (length / vector_norm(turned, dim=-1, keepdim=True).clamp_min(TINY))
    return torch.where(strength == 0, x, turned.to(x.dtype))


def edited(rows: Tensor, is_image: Tensor, directions: Tensor) -> Tensor:
    """The whole edit at λ = 1, of tokens 0..N-2: [2 (key, value), layers, kv_heads, tokens, dim].

    `directions` are a vectors file's four tensors.
    """
    image, text = directions.unflatten(0, (2, 2))[..., None, :]
    one = directions.new_ones(1)
    rows = torch.cat([rows[..., :-1, :], steer(rows[..., -1:, :], text, one)], -2)
    where = is_image.nonzero()[:, 0]
    return rows.index_copy(-2, where, steer(rows.index_select(-2, where), image, one))
