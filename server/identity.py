"""vLLM takes a client's `uuid` for the picture itself, and serves whichever it saw first."""

from typing import Any

from cachetools import LRUCache
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.hasher import MultiModalHasher

MAX_REMEMBERED = 100_000


class Identities:
    """Media that are sent are known by their content. A `uuid` alone stands for what it named."""

    def __init__(self, algorithm: Any) -> None:
        self.algorithm = algorithm
        # None for a uuid that has come with two contents.
        self.contents: LRUCache[str, str | None] = LRUCache(MAX_REMEMBERED)

    def by_content(self, prompt: dict[str, Any]) -> dict[str, Any]:
        named, data = {}, prompt.get("multi_modal_data") or {}
        for modality, uuids in (prompt.get("multi_modal_uuids") or {}).items():
            items = data.get(modality)
            if not isinstance(items, list):  # Embeddings are joined into one.
                items = [None if items is None else (items, n) for n in range(len(uuids))]
            pairs, scope = zip(uuids, items, strict=True), (prompt.get("cache_salt"), modality)
            named[modality] = [
                None if uuid is None else self.resolve(repr((scope, uuid)), item)
                for uuid, item in pairs
            ]
        return prompt | {"multi_modal_uuids": named} if named else prompt

    def resolve(self, uuid: str, item: Any) -> str:
        key = MultiModalHasher.hash_kwargs(self.algorithm, uuid=uuid)
        if item is not None:
            content = MultiModalHasher.hash_kwargs(self.algorithm, item=item)
            self.contents[key] = content if self.contents.get(key, content) == content else None
            return content
        if known := self.contents.get(key):
            return known
        why = "has named several files" if key in self.contents else "is not known here"
        raise VLLMValidationError(f"uuid: it {why}; send the file itself", parameter="uuid")
