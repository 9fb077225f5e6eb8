"""A vision-language model in transformers, for making directions."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature, DynamicCache

from vllm_pti.errors import PTIError


def cache_of(rows: torch.Tensor) -> DynamicCache:
    """`rows` is [batch, 2 (key, value), layers, kv_heads, tokens, head_dim]."""
    cache = DynamicCache()
    for layer, pair in enumerate(rows.unbind(2)):
        keys, values = pair.unbind(1)
        cache.update(keys, values, layer)
    return cache


class LocalModel:
    def __init__(self, name: str, preprocessing: dict[str, Any], dtype: str) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(name)
            self.model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError, ImportError) as error:
            raise PTIError(f"{name} does not load as a vision-language model: {error}") from None
        known = self.processor.image_processor.valid_kwargs.__annotations__
        if unknown := sorted(preprocessing.keys() - known):
            raise PTIError(f"--mm-processor-kwargs: {name} has no setting {unknown[0]!r}.")
        self.model.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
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
    def prefill(self, inputs: Mapping[str, Any]) -> tuple[DynamicCache, torch.Tensor]:
        """The cache, and its rows as [2 (key, value), layers, kv_heads, tokens, head_dim]."""
        cache: Any = DynamicCache()
        self.model(**inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return cache, torch.stack([torch.cat([row.keys, row.values]) for row in cache.layers], 1)

    def image_rows(self, inputs: BatchFeature) -> torch.Tensor:
        """Bool [tokens]."""
        return inputs["input_ids"][0] == self.model.config.image_token_id
