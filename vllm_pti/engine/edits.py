"""What the scheduler tells the workers to edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from vllm_pti.jobs import Jobs


@dataclass(frozen=True)
class Plan:
    """Fixed for a request's life."""

    vectors: int  # Index into the catalog.
    strengths: list[float]
    image_spans: list[tuple[int, int]]
    boundary: int  # N-1
    search: str | None = None  # As in an Order.

    @property
    def text_row(self) -> int:
        return self.boundary - 1

    def blocks(self, block_size: int) -> list[int]:
        """The indices, in a block table, of the blocks with a row to edit."""
        indices = {self.text_row // block_size}
        for start, stop in self.image_spans:
            indices.update(range(start // block_size, (stop - 1) // block_size + 1))
        return sorted(indices)


@dataclass(frozen=True)
class Edit:
    """Due before the forward pass of the step that carries it."""

    request_id: str
    plan: Plan
    # For each KV cache group: the block table after the copies, without this step's new blocks,
    block_ids: tuple[list[int], ...]
    # and for each index in it that is edited, the block that holds the unsteered rows.
    sources: tuple[dict[int, int], ...]

    def jobs(self, group: int, block_size: int, kernel_block_size: int) -> Jobs:
        table, sources = np.array(self.block_ids[group]), self.sources[group]
        indices = np.array(list(sources))
        split = partial(kernel_blocks, parts=block_size // kernel_block_size)
        is_image = np.zeros(len(table) * block_size, bool)
        for start, stop in self.plan.image_spans:
            is_image[start:stop] = True
        kernel_indices = split(indices)
        text_block, text_row = divmod(self.plan.text_row, kernel_block_size)
        count = len(kernel_indices)
        return Jobs(
            source=split(np.array(list(sources.values()))),
            target=split(table[indices]),
            vectors=np.full(count, self.plan.vectors),
            text_row=np.where(kernel_indices == text_block, text_row, -1),
            image_rows=is_image.reshape(-1, kernel_block_size)[kernel_indices],
            strengths=np.full((count, 2, 2), np.reshape(self.plan.strengths, (2, 2)), np.float32),
        )


def kernel_blocks(blocks: np.ndarray, parts: int) -> np.ndarray:
    """A backend may split each of the scheduler's blocks into several of its own."""
    return (blocks[:, None] * parts + np.arange(parts)).ravel()


def batch(edits: Sequence[Edit], group: int, block_size: int, kernel_block_size: int) -> Jobs:
    jobs = [edit.jobs(group, block_size, kernel_block_size) for edit in edits]
    return Jobs(*map(np.concatenate, zip(*jobs, strict=True)))
