"""Fits directions, and searches the strengths of given ones. The model is frozen."""

import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from vllm_pti.calibration.forcing import Forcing
from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.whitening import Whitening
from vllm_pti.errors import PTIError
from vllm_pti.files import write_atomically
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors

BATCH = 2
LEARNING_RATE = 8e-3
SAVE_EVERY = 25
# (λk, λv). It reaches the paper's choices for all three of its models.
GRID = [*itertools.product([0.02, 0.1], [0.05, 0.1, 0.2, 0.6]), (0.2, 0.4)]


def fit(
    forcing: Forcing, lessons: Sequence[Lesson], shape: tuple[int, ...], checkpoint: Path
) -> np.ndarray:
    """One pass over `lessons`, resumed from `checkpoint` if it exists."""
    # At exactly zero, the formula's cosine has no gradient.
    start = 1e-3 * torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    directions = start.to(forcing.local.model.device)
    optimizer, steps = Whitening.like(directions), len(lessons) // BATCH
    if checkpoint.exists():
        directions, state = torch.load(checkpoint, directions.device, weights_only=True)
        optimizer = Whitening(**state)

    for step in tqdm(range(optimizer.steps, steps), "Fitting", steps, initial=optimizer.steps):
        directions.requires_grad_()
        gradients = torch.stack(
            [
                torch.autograd.grad(forcing.loss(lesson, directions), directions)[0]
                for lesson in lessons[step * BATCH : (step + 1) * BATCH]
            ]
        )
        if not gradients.isfinite().all():
            raise PTIError(f"The gradient overflowed {forcing.local.model.dtype}. Change --dtype.")
        warm_up, decay = min(1, (step + 1) / (0.05 * steps)), 1 - step / steps
        rate = LEARNING_RATE * warm_up * decay
        directions = directions.detach() - rate * optimizer.step(gradients)
        if optimizer.steps % SAVE_EVERY == 0 or optimizer.steps == steps:
            saved = io.BytesIO()
            torch.save((directions, vars(optimizer)), saved)
            write_atomically(checkpoint, saved.getvalue())
    return directions.cpu().numpy()


def search_strengths(forcing: Forcing, lessons: Sequence[Lesson], vectors: Vectors) -> Strengths:
    """Those in the grid with the lowest loss."""

    def loss(strengths: Strengths) -> float:
        directions = torch.from_numpy(vectors.scaled(strengths))
        return forcing.total_loss(lessons, directions.to(forcing.local.model.device))

    return min(tqdm([Strengths.both(*pair) for pair in GRID], "Strengths"), key=loss)
