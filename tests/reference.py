"""The paper's formula as it is written, in float64. It shares no code with the product."""

import torch.nn.functional as F


def turn(rows, direction, strength):
    if strength == 0:
        return rows
    x, d = rows.double(), direction.double()
    unit = F.normalize(x, dim=-1)
    cosine = (unit * F.normalize(d, dim=-1)).sum(-1, keepdim=True)
    moved = unit + strength * (1 + (-cosine).clamp(min=0)) * d
    return (x.norm(dim=-1, keepdim=True) * F.normalize(moved, dim=-1)).to(rows.dtype)
