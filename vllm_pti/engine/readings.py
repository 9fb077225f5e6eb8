"""A worker's readings, from a request's first chunk until they are collected."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from cachetools import TTLCache
from vllm.config import ModelConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger

from vllm_pti.engine.decoder import Decoder
from vllm_pti.engine.eager import eager
from vllm_pti.engine.surveys import Chunk, Survey
from vllm_pti.engine.taps import Part, Tap
from vllm_pti.sadt.probe import Reading

HELD_BYTES = 1 << 29
HELD_SECONDS = 600

logger = init_logger(f"vllm.{__name__}")


class Readings:
    """A reading that missed any of its values is dropped, so that its caller finds none."""

    def __init__(self, open_decoder: Callable[[], Decoder]) -> None:
        self.unfinished: dict[str, Part] = {}  # By request id.
        self.finished: TTLCache[str, Part] = TTLCache(HELD_BYTES, HELD_SECONDS, getsizeof=Part.size)
        self.open_decoder = cache(open_decoder)

    def __len__(self) -> int:
        return len(self.unfinished) + len(self.finished)

    def drop(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self.unfinished.pop(request_id, None)

    @contextmanager
    def take(self, chunks: Sequence[Chunk], runner: Any) -> Iterator[None]:
        """Around the step that computes `chunks`."""
        for chunk in chunks:
            if chunk.start <= chunk.survey.first:  # Again, after a preemption.
                reading = blank(chunk.survey, runner.model_config)
                self.unfinished[chunk.request_id] = Part(chunk.survey.probe, reading)
        try:
            decoder = self.open_decoder()
        except AttributeError, KeyError, ValueError:
            logger.exception("This model's layers cannot be read.")
            self.unfinished.clear()
            yield
            return

        held = self.unfinished
        taps = [Tap(decoder, c, held[c.request_id]) for c in chunks if c.request_id in held]
        with eager(runner, decoder.module), ExitStack() as hooks:
            for tap in taps:
                for handle in tap.attach():
                    hooks.enter_context(handle)
            yield
        for tap in taps:
            if tap.due or tap.chunk.stop >= tap.survey.length:
                part = held.pop(tap.chunk.request_id)
                if not tap.due:
                    self.finished[tap.probe.id] = part

    @torch.inference_mode()
    def collect(self, probe_id: str) -> bytes | None:
        """Every rank must call this alike. Those of the last stage have the whole reading."""
        stages, mine = get_pp_group(), self.finished.pop(probe_id, None)
        parts: list[Any] = [mine] * stages.world_size
        if stages.world_size > 1:
            gathered = parts if stages.is_last_rank else None
            torch.distributed.gather_object(mine, gathered, stages.last_rank, stages.cpu_group)
        if not (mine and stages.is_last_rank and all(parts)):
            return None
        for part in parts[:-1]:
            for total, share in zip(mine.reading[1:], part.reading[1:], strict=True):
                total += share
            for waiting in part.waiting:
                mine.read_lens(self.open_decoder(), *waiting)
        return mine.reading.dump() if get_tp_group().is_first_rank else None


def blank(survey: Survey, model: ModelConfig) -> Reading:
    vocabulary = 0 if survey.probe.whole_logits_at is None else model.get_vocab_size()
    probe, objects, patches = survey.probe, len(survey.positions), len(survey.patches)
    return Reading(
        images=survey.images,
        attention=np.zeros((objects, len(probe.attention_layers), patches), np.float32),
        lens_tokens=np.zeros((len(probe.lens_layers), patches), np.int32),
        lens_logprobs=np.zeros((objects, len(probe.lens_layers), patches), np.float32),
        logprobs=np.zeros(objects, np.float32),
        entropies=np.zeros(objects, np.float32),
        states=np.zeros((len(survey.states), model.get_hidden_size()), np.float32),
        whole_logits=np.zeros((2, vocabulary), np.float32),
    )
