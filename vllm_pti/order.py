"""What travels with a steered request, from its caller to the scheduler."""

from collections.abc import Iterable
from copy import copy
from typing import Annotated

from pydantic import Field, StrictInt, StrictStr
from vllm import SamplingParams
from vllm.multimodal.inputs import PlaceholderRange

from vllm_pti.catalog import Steering
from vllm_pti.errors import PTIError

KEY = "vllm_pti"  # In `SamplingParams.extra_args`.


class Order(Steering):
    # N, where it is less than the whole prompt, as when an answer is continued.
    prompt_length: StrictInt | None = None
    # Or the number of tokens after those N, for a caller that cannot count an image's tokens.
    answer_length: Annotated[StrictInt, Field(ge=0)] = 0
    # A secret of one beam search. Its requests go on from each other's steered blocks.
    search: StrictStr | None = None

    def attach(self, params: SamplingParams) -> SamplingParams:
        params = copy(params)
        params.extra_args = {**(params.extra_args or {}), KEY: self.model_dump()}
        return params

    def boundary(self, num_prompt_tokens: int, images: Iterable[PlaceholderRange]) -> int:
        """N-1: the rows before it are edited, and it is the first token to see the edit."""
        length = self.prompt_length
        if length is None:
            length = num_prompt_tokens - self.answer_length
        if not 2 <= length <= num_prompt_tokens:
            raise PTIError(f"pti: the prompt length must be from 2 to {num_prompt_tokens}", "pti")
        if any(stop >= length for _, stop in image_spans(images)):
            raise PTIError("pti: the prompt needs a token after its last image", "pti")
        return length - 1


def image_spans(images: Iterable[PlaceholderRange]) -> list[tuple[int, int]]:
    """[start, stop) of each run of image tokens. The separators among them are left out."""
    return [(first, last + 1) for image in images for first, last in image.extract_embeds_range()]
