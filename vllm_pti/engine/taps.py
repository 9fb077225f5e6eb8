"""Module hooks that reduce one chunk's queries and hidden states into its request's reading."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index

from vllm_pti.engine.edits import kernel_blocks
from vllm_pti.engine.surveys import Chunk
from vllm_pti.paged_cache import PagedCache
from vllm_pti.sadt.lens import attention, lens
from vllm_pti.sadt.probe import Reading

ROWS = 64  # Reduced at a time, which bounds the logits and the scores.

logger = init_logger(f"vllm.{__name__}")


class Layer(NamedTuple):
    attention: Any
    group: int
    block_size: int  # The scheduler's.
    cache: PagedCache
    place: int  # Among that cache's layers.


class Decoder:
    """The parts of a language model that are tapped."""

    def __init__(
        self, model: Any, names: Sequence[list[str]], groups: Mapping[int, tuple[int, PagedCache]]
    ) -> None:
        """`names` are each KV cache group's layers."""
        found = {m.layer_name: (p, m) for p, m in model.named_modules() if isinstance(m, Attention)}
        self.layers = {
            extract_layer_index(name): Layer(found[name][1], group, *groups[group], place)
            for group in groups
            for place, name in enumerate(names[group])
        }
        path, _ = found[self.layers[0].attention.layer_name]
        self.module = model.get_submodule(path.rpartition(".layers.")[0])
        # Each is called with the two halves of the residual stream, or at first with all of it.
        self.norms = [*(layer.input_layernorm for layer in self.module.layers), self.module.norm]
        self.head: Callable[[Tensor], Tensor] = model.compute_logits


def residual(stream: Sequence[Tensor], rows: Tensor) -> Tensor:
    return torch.stack([half[rows] for half in stream]).sum(0)


class Tap:
    def __init__(self, decoder: Decoder, chunk: Chunk, reading: Reading) -> None:
        self.decoder, self.chunk, self.reading = decoder, chunk, reading
        self.survey, self.probe = chunk.survey, chunk.survey.probe
        self.tokens = torch.tensor([token for token, _ in self.probe.objects], dtype=torch.long)
        self.due = 0  # Hooks that have not done their work.

    def attach(self) -> Iterator[RemovableHandle]:
        decoder = self.decoder
        for column, layer in enumerate(self.probe.lens_layers):
            hook = self.hook(partial(self.read_lens, column))
            yield decoder.norms[layer].register_forward_pre_hook(hook)
        for column, layer in enumerate(self.probe.attention_layers):
            hook = self.hook(partial(self.read_attention, column, decoder.layers[layer]))
            yield decoder.layers[layer].attention.register_forward_hook(hook)
        yield decoder.norms[-1].register_forward_pre_hook(self.hook(self.read_choices))
        middle = decoder.norms[len(decoder.layers) // 2 + 1]
        yield middle.register_forward_pre_hook(self.hook(self.read_states))

    def hook(self, read: Callable[[Sequence[Tensor]], None]) -> Callable[..., None]:
        def run(module: Any, inputs: Sequence[Tensor], *_: Any) -> None:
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
        layer, start = self.decoder.layers[0], self.chunk.start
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

    def logits(self, stream: Sequence[Tensor], rows: Tensor, norm: bool) -> Tensor:
        hidden = residual(stream, rows)
        # `forward` skips the norm's hooks.
        return self.decoder.head(self.decoder.norms[-1].forward(hidden) if norm else hidden)

    def read_lens(self, column: int, stream: Sequence[Tensor]) -> None:
        for patches, rows in self.batches(self.survey.patches):
            logits = self.logits(stream, rows, self.probe.lens_norm)
            top, logprobs = lens(logits, self.tokens)
            for row in np.flatnonzero(patches == self.probe.whole_logits_at):
                self.reading.whole_logits[0] = logits[row].float().cpu()
            self.reading.lens_tokens[column, patches] = top.cpu()
            self.reading.lens_logprobs[:, column, patches] = logprobs.T.cpu()

    def read_choices(self, stream: Sequence[Tensor]) -> None:
        for objects, rows in self.batches(self.survey.positions):
            logprobs = self.logits(stream, rows, True).log_softmax(-1, torch.float32)
            self.reading.logprobs[objects] = logprobs[:, self.tokens[objects]].diagonal().cpu()
            self.reading.entropies[objects] = torch.special.entr(logprobs.exp()).sum(-1).cpu()
            if self.probe.whole_logits_at is not None:
                self.reading.whole_logits[1] = logprobs[-1].cpu()

    def read_states(self, stream: Sequence[Tensor]) -> None:
        for states, rows in self.batches(self.survey.states):
            self.reading.states[states] = residual(stream, rows).float().cpu()

    def read_attention(self, column: int, layer: Layer, inputs: Sequence[Tensor]) -> None:
        """After the layer has run, when the cache holds this chunk's keys too."""
        module, parts = layer.attention, layer.block_size // layer.cache.block_size
        for objects, rows in self.batches(self.survey.positions):
            blocks = kernel_blocks(np.array(self.chunk.block_ids[layer.group]), parts)
            keys = layer.cache.keys(layer.place, torch.from_numpy(blocks))
            weights = attention(
                inputs[0][rows].view(len(rows), module.num_heads, -1),
                keys,
                torch.from_numpy(self.survey.positions[objects]).to(keys.device),
                module.impl.scale,
                module.sliding_window,
                module.impl.logits_soft_cap,
            )
            self.reading.attention[objects, column] = weights[:, self.survey.patches].cpu()
