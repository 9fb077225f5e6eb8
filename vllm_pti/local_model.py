"""A vision-language model in transformers, for making directions and for checking an engine."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature, DynamicCache

from vllm_pti.errors import PTIError
from vllm_pti.formula import edited
from vllm_pti.precision import chosen_dtype


def cache_of(rows: torch.Tensor) -> DynamicCache:
    """`rows` is [batch, 2 (key, value), layers, kv_heads, tokens, head_dim]."""
    cache = DynamicCache()
    for layer, pair in enumerate(rows.unbind(2)):
        keys, values = pair.unbind(1)
        cache.update(keys, values, layer)
    return cache


class Opened(NamedTuple):
    """An answer that is about to be forced."""

    rows: torch.Tensor  # Of tokens 0..N-2: [2 (key, value), layers, kv_heads, tokens, head_dim]
    is_image: torch.Tensor  # Bool [tokens]
    feed: torch.Tensor  # Token N-1, and the answer but for its last token.
    positions: torch.Tensor  # Of those.

    def inputs(self, directions: torch.Tensor | None = None) -> dict[str, Any]:
        """For the model, after an edit by `directions` at λ = 1, if there are any."""
        rows = self.rows if directions is None else edited(self.rows, self.is_image, directions)
        cache = cache_of(rows[None])
        return {"input_ids": self.feed, "position_ids": self.positions, "past_key_values": cache}


class LocalModel:
    def __init__(
        self, name: str, preprocessing: dict[str, Any], dtype: str, gpu: bool = True
    ) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(name)
            # By default, transformers 5.27 needs the `kernels` package.
            self.model: Any = AutoModelForImageTextToText.from_pretrained(
                name, dtype=chosen_dtype(dtype), use_kernels=False
            )
        except (OSError, ValueError, ImportError) as error:
            raise PTIError(f"{name} does not load as a vision-language model: {error}") from None
        known = self.processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(preprocessing.keys() - known):
            raise PTIError(f"--mm-processor-kwargs: {name} has no setting {unknown[0]!r}.")
        self.model.requires_grad_(False).to("cuda" if gpu and torch.cuda.is_available() else "cpu")
        self.name, self.preprocessing = name, preprocessing

        # The vision tower is most of a forward pass, and images come round again.
        self.features: dict[Hashable, Any] = {}
        self._key: Hashable = None
        self._see, self.model.model.get_image_features = (
            self.model.model.get_image_features,
            self._recall,
        )

    def _recall(self, *args: Any, **kwargs: Any) -> Any:
        if self._key not in self.features:
            features = self._see(*args, **kwargs)
            features.last_hidden_state = None
            self.features[self._key] = features
        return self.features[self._key]

    def encode(self, image: Image.Image, text: str, system: str | None = None) -> BatchFeature:
        """The inputs for the next forward pass."""
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        if system:
            chat.insert(0, {"role": "system", "content": [{"type": "text", "text": system}]})
        self._key = image.size, hash(image.tobytes())
        # As in vLLM's chat route, the template alone decides on special tokens.
        return self.processor(
            text=[self.processor.apply_chat_template(chat, add_generation_prompt=True)],
            images=[[image]],
            add_special_tokens=False,
            return_tensors="pt",
            **self.preprocessing,
        ).to(self.model.device, self.model.dtype)

    @torch.no_grad()
    def prefill(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        """The cache's rows, as [2 (key, value), layers, kv_heads, tokens, head_dim]."""
        cache: Any = DynamicCache()
        self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return torch.stack([torch.cat([row.keys, row.values]) for row in cache.layers], 1)

    def open_answer(self, inputs: BatchFeature, answer: list[int]) -> Opened:
        """Prefills tokens 0..N-2, which is where the edit falls."""
        ids = inputs["input_ids"]
        # Whatever else has a value for each token is cut with them.
        rows = self.prefill(
            {k: x[:, :-1] if x.shape == ids.shape else x for k, x in inputs.items()}
        )
        feed = torch.cat([ids[:, -1:], ids.new_tensor([answer[:-1]])], dim=1)
        # Under M-RoPE an image takes fewer positions than rows, and the model keeps the last gap.
        shift = getattr(self.model.model, "rope_deltas", None)
        first = ids.shape[1] - 1 + (0 if shift is None else int(shift))
        positions = first + torch.arange(feed.shape[1], device=ids.device)[None]
        return Opened(rows, self.image_rows(inputs)[:-1], feed, positions)

    def image_rows(self, inputs: BatchFeature) -> torch.Tensor:
        """Bool [tokens]."""
        return inputs["input_ids"][0] == self.model.config.image_token_id
