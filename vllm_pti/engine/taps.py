"""Module hooks that reduce one chunk's queries and hidden states into its request's reading."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from vllm_pti.engine.decoder import Decoder, Layer, residual
from vllm_pti.engine.edits import kernel_blocks
from vllm_pti.engine.surveys import Chunk
from vllm_pti.sadt.lens import attention, lens
from vllm_pti.sadt.probe import Probe, Reading

ROWS = 64  # Reduced at a time, which bounds the logits and the scores.

type Inputs = tuple[Tensor, ...]

logger = init_logger(f"vllm.{__name__}")


@dataclass
class Part:
    """What one pipeline stage has read. The rest of its reading is zeros."""

    probe: Probe
    reading: Reading
    # Image rows that wait for the last stage's LM head: the arguments of `read_lens`.
    waiting: list[tuple[int, np.ndarray, Tensor]] = field(default_factory=list)

    def size(self) -> int:
        return sum(x.nbytes for x in self.reading) + sum(x.nbytes for *_, x in self.waiting)

    @property
    def tokens(self) -> Tensor:
        return torch.tensor([token for token, _ in self.probe.objects], dtype=torch.long)

    def read_lens(self, decoder: Decoder, column: int, patches: np.ndarray, hidden: Tensor) -> None:
        if not decoder.is_last:
            return self.waiting.append((column, patches, hidden.cpu()))
        logits = decoder.logits(hidden, self.probe.lens_norm)
        top, logprobs = lens(logits, self.tokens)
        for row in np.flatnonzero(patches == self.probe.whole_logits_at):
            self.reading.whole_logits[0] = logits[row].float().cpu()
        self.reading.lens_tokens[column, patches] = top.cpu()
        self.reading.lens_logprobs[:, column, patches] = logprobs.T.cpu()


@contextmanager
def after_forward(module: Any, hook: Callable[[Any, Inputs], None]) -> Iterator[None]:
    """vLLM's transformers backend calls attention's `forward` itself, which skips torch's hooks."""
    stock, before = module.forward, vars(module).get("forward")

    def forward(*inputs: Tensor, **kwargs: Any) -> Tensor:
        output = stock(*inputs, **kwargs)
        hook(module, inputs)
        return output

    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before


class Tap:
    def __init__(self, decoder: Decoder, chunk: Chunk, part: Part) -> None:
        self.decoder, self.chunk, self.part = decoder, chunk, part
        self.survey, self.probe, self.reading = chunk.survey, part.probe, part.reading
        self.due = 0  # Hooks that have not done their work.

    def attach(self) -> Iterator[AbstractContextManager[Any]]:
        decoder, lens_layers = self.decoder, enumerate(self.probe.lens_layers)
        at_norms: list[tuple[int, Callable[[Inputs], None]]] = [
            *((layer, partial(self.read_lens, column)) for column, layer in lens_layers),
            (decoder.depth // 2 + 1, self.read_states),
            (decoder.depth, self.read_choices),
        ]
        for index, read in at_norms:
            if index in decoder.norms:
                yield decoder.norms[index].register_forward_pre_hook(self.hook(read))
        for column, index in enumerate(self.probe.attention_layers):
            if layer := decoder.layers.get(index):
                hook = self.hook(partial(self.read_attention, column, layer))
                yield after_forward(layer.attention, hook)

    def hook(self, read: Callable[[Inputs], None]) -> Callable[[Any, Inputs], None]:
        def run(module: Any, inputs: Inputs) -> None:
            try:
                read(inputs)
                self.due -= 1
            except Exception:  # It would end the engine.
                logger.exception("Request %s cannot be read.", self.chunk.request_id)

        self.due += 1
        return run

    @cached_property
    def shift(self) -> int:
        """From a position to its row in the batch. Slots show that alike on every runner."""
        layer, start = self.decoder.first, self.chunk.start
        block, offset = divmod(start, layer.block_size)
        slot = self.chunk.block_ids[layer.group][block] * layer.block_size + offset
        slots: Any = get_forward_context().slot_mapping
        return int((slots[layer.attention.layer_name] == slot).nonzero()[0]) - start

    def batches(self, positions: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Indices into `positions`, with their rows in the batch."""
        indices = self.chunk.among(positions)
        for start in range(0, len(indices), ROWS):
            some = indices[start : start + ROWS]
            yield some, torch.from_numpy(positions[some] + self.shift)

    def read_lens(self, column: int, stream: Inputs) -> None:
        for patches, rows in self.batches(self.survey.patches):
            self.part.read_lens(self.decoder, column, patches, residual(stream, rows))

    def read_choices(self, stream: Inputs) -> None:
        for objects, rows in self.batches(self.survey.positions):
            logits = self.decoder.logits(residual(stream, rows), norm=True)
            logprobs = logits.log_softmax(-1, torch.float32)
            self.reading.logprobs[objects] = logprobs[:, self.part.tokens[objects]].diagonal().cpu()
            self.reading.entropies[objects] = torch.special.entr(logprobs.exp()).sum(-1).cpu()
            if self.probe.whole_logits_at is not None:
                self.reading.whole_logits[1] = logprobs[-1].cpu()

    def read_states(self, stream: Inputs) -> None:
        for states, rows in self.batches(self.survey.states):
            self.reading.states[states] = residual(stream, rows).float().cpu()

    def read_attention(self, column: int, layer: Layer, inputs: Inputs) -> None:
        """After the layer has run, when the cache holds this chunk's keys too."""
        module, parts = layer.attention, layer.block_size // layer.cache.block_size
        for objects, rows in self.batches(self.survey.positions):
            blocks = kernel_blocks(np.array(self.chunk.block_ids[layer.group]), parts)
            keys = layer.keys(torch.from_numpy(blocks))
            weights = attention(
                inputs[0][rows].view(len(rows), module.num_heads, -1),
                keys,
                torch.from_numpy(self.survey.positions[objects]).to(keys.device),
                module.impl.scale,
                module.sliding_window,
                module.impl.logits_soft_cap,
            )
            # Each rank has as many of the query heads as any other.
            by_rank = get_tp_group().all_gather(weights[None, :, self.survey.patches], dim=0)
            self.reading.attention[objects, column] = by_rank.mean(0).cpu()
