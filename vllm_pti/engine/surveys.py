"""What the scheduler tells the worker to read."""

from dataclasses import dataclass

import numpy as np
from vllm.config import VllmConfig
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.request import Request

from vllm_pti.errors import PTIError
from vllm_pti.order import image_spans
from vllm_pti.sadt.probe import Probe

MAX_VALUES = 1 << 24  # In one reading.
MAX_SENT = 3 << 25  # Values of hidden states that may wait for the last pipeline stage.


@dataclass(frozen=True)
class Survey:
    """A probe, placed in its request."""

    probe: Probe
    length: int
    positions: np.ndarray  # int [objects]
    patches: np.ndarray  # int [patches]: their positions.
    images: np.ndarray  # As in a Reading.
    states: np.ndarray  # int [states]: their positions.

    @property
    def first(self) -> int:
        """The first position that is read. A prefix hit must end there, having no hidden states."""
        patches = self.patches[:1] if self.probe.lens_layers else ()
        return int(min([*patches, *self.positions, *self.states, self.length - 1]))

    @classmethod
    def of(cls, probe: Probe, request: Request, config: VllmConfig) -> Survey:
        model, images = config.model_config, image_ranges(request)
        length, layers = request.num_prompt_tokens, model.get_total_num_hidden_layers()
        opening = length - probe.answer_length
        patches = [row for span in image_spans(images) for row in range(*span)]
        if not patches or patches[-1] >= opening - 1:
            raise PTIError("sadt: the prompt needs an image, and a token after it", "sadt")
        if (
            any(layer >= layers for layer in probe.attention_layers)
            or any(layer > layers for layer in probe.lens_layers)
            or any(token >= model.get_vocab_size() for token, _ in probe.objects)
            or any(before > probe.answer_length for _, before in probe.objects)
            or any(after >= length for after in probe.states)
            or (probe.whole_logits_at or 0) >= len(patches)
        ):
            raise PTIError("sadt: the probe does not fit this request or this engine", "sadt")
        maps = len(probe.objects) * (len(probe.attention_layers) + len(probe.lens_layers))
        if maps * len(patches) + len(probe.states) * model.get_hidden_size() > MAX_VALUES:
            raise PTIError(
                f"sadt: {len(probe.objects)} objects are too many for {len(patches)} image tokens; "
                "list fewer `objects`, or send fewer or smaller images",
                "sadt",
            )
        sent = len(probe.lens_layers) * len(patches) * model.get_hidden_size()
        if config.parallel_config.pipeline_parallel_size > 1 and sent > MAX_SENT:
            raise PTIError(
                f"sadt: {len(patches)} image tokens in {len(probe.lens_layers)} lens layers are "
                "too many for a pipeline; send fewer or smaller images, or fewer `lens_layers`",
                "sadt",
            )
        positions = [opening - 1 + before for _, before in probe.objects]
        ranges = [(i.offset, i.offset + i.length, i.get_num_embeds()) for i in images]
        states = [length - 1 - after for after in probe.states]
        return cls(probe, length, *(np.array(x, int) for x in (positions, patches, ranges, states)))


@dataclass(frozen=True)
class Chunk:
    """The positions of a surveyed request that one step computes."""

    request_id: str
    survey: Survey
    start: int
    stop: int
    block_ids: tuple[list[int], ...]  # For each KV cache group.

    def among(self, positions: np.ndarray) -> np.ndarray:
        """The indices of those `positions` that are in this chunk."""
        return np.flatnonzero((self.start <= positions) & (positions < self.stop))


def image_ranges(request: Request) -> list[PlaceholderRange]:
    return [item.mm_position for item in request.mm_features if item.modality == "image"]
