"""Keeps steered blocks private: shared ones are copied on write, and no other client finds any."""

from copy import copy
from hashlib import sha256
from typing import Any, cast

from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.request import Request

from vllm_pti.engine.edits import Edit, Plan
from vllm_pti.engine.names import require
from vllm_pti.engine.surveys import Survey


class PTIKVCacheManager(KVCacheManager):
    plans: dict[str, Plan]
    surveys: dict[str, Survey]
    edits: list[Edit]
    copied: list[KVCacheBlock]

    @classmethod
    def adopt(cls, manager: KVCacheManager) -> PTIKVCacheManager:
        """The scheduler builds its manager with no way to choose the class."""
        require("KV cache manager", manager)
        require("KV cache group's manager", manager.coordinator.single_type_managers[0])
        require("request", Request("", [0], SamplingParams(), None))
        manager.__class__ = cls
        self = cast(PTIKVCacheManager, manager)
        self.plans, self.surveys, self.edits, self.copied = {}, {}, [], []
        return self

    def _public_tokens(self, plan: Plan) -> int:
        """Those before the block that holds the text row. No later one is published or reused."""
        return plan.text_row - plan.text_row % self.coordinator.scheduler_block_size

    def get_computed_blocks(self, request: Request, *args: Any) -> tuple[KVCacheBlocks, int, int]:
        """A hit leaves the text row to compute, so that the edit falls in a later step."""
        limits = []
        if plan := self.plans.get(request.request_id):
            limits.append(self._public_tokens(plan))
            if plan.search and request.request_id not in self.surveys:
                hit = super().get_computed_blocks(self._in_search(request, plan), *args)
                if hit[1] > plan.boundary:  # A shorter one is no use: the prompt needs plain rows.
                    return hit
        if survey := self.surveys.get(request.request_id):
            limits.append(survey.first)
        if limits:
            request = copy(request)  # vLLM leaves a request's last token to compute.
            request._all_token_ids = request._all_token_ids[: min(limits) + 1]
        return super().get_computed_blocks(request, *args)

    def _in_search(self, request: Request, plan: Plan) -> Request:
        """A copy, in which each block that steering changes has a hash of that search's own."""
        size, key = self.coordinator.scheduler_block_size, sha256(repr(plan).encode()).digest()
        parts, edited = size // self.block_pool.hash_block_size, set(plan.blocks(size))
        last, request = max(edited), copy(request)
        request.block_hashes = [
            BlockHash(key + plain) if index // parts in edited or index // parts > last else plain
            for index, plain in enumerate(request.block_hashes)
        ]
        return request

    def finish(self, request: Request) -> None:
        """A beam leaves its blocks to the next ones, which would otherwise compute them again."""
        plan = self.plans.pop(request.request_id, None)
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
        if not (plan and plan.search and self.enable_caching and tokens > plan.boundary):
            return
        request = self._in_search(request, plan)
        for group, manager in enumerate(self.coordinator.single_type_managers):
            size, blocks = manager.block_size, manager.req_to_blocks[request.request_id]
            for index, block in enumerate(blocks[: tokens // size]):
                if block.block_hash is None:
                    self.block_pool.cache_full_blocks(
                        request, blocks, index, index + 1, size, group
                    )

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        if plan := self.plans.get(request.request_id):
            num_computed_tokens = min(num_computed_tokens, self._public_tokens(plan))
        super().cache_blocks(request, num_computed_tokens)

    def allocate_slots(  # type: ignore[override]
        self, request: Request, num_new_tokens: int, **kwargs: Any
    ) -> KVCacheBlocks | None:
        plan = self.plans.get(request.request_id)
        if plan is None:
            return super().allocate_slots(request, num_new_tokens, **kwargs)

        kwargs["delay_cache_blocks"] = True
        start = request.num_computed_tokens + kwargs.get("num_new_computed_tokens", 0)
        if start == plan.boundary:
            # A block that others hold must be copied. Without room, vLLM preempts as usual.
            blocks = self._blocks_to_edit(request, plan)
            kwargs["reserved_blocks"] = sum(block.ref_cnt > 1 for _, _, block in blocks)
        new_blocks = super().allocate_slots(request, num_new_tokens, **kwargs)
        if new_blocks is not None and start < plan.boundary:
            self.cache_blocks(request, start + num_new_tokens)
        elif new_blocks is not None and start == plan.boundary:
            self._make_private(request, plan, new_blocks, kwargs["reserved_blocks"])
        return new_blocks

    def _blocks_to_edit(self, request: Request, plan: Plan) -> list[tuple[int, int, KVCacheBlock]]:
        """(group, index in its block table, block). Blocks behind a sliding window are null."""
        return [
            (group, index, block)
            for group, manager in enumerate(self.coordinator.single_type_managers)
            for index in plan.blocks(manager.block_size)
            if not (block := manager.req_to_blocks[request.request_id][index]).is_null
        ]

    def _make_private(
        self, request: Request, plan: Plan, new_blocks: KVCacheBlocks, reserved: int
    ) -> None:
        pool, managers = self.block_pool, self.coordinator.single_type_managers
        # Copying a block with one holder only keeps the image cached. That is not worth a
        # preemption, so every running request is left room to grow.
        running = sum(len(manager.req_to_blocks) for manager in managers)
        spare = pool.get_num_free_blocks() - reserved - running
        sources: tuple[dict[int, int], ...] = tuple({} for _ in managers)
        for group, index, block in self._blocks_to_edit(request, plan):
            sources[group][index] = block.block_id
            if pool.is_block_writable(block):
                continue
            if block.ref_cnt == 1 and (spare := spare - 1) < 0:
                pool.evict_blocks({block.block_id})
            else:
                managers[group].req_to_blocks[request.request_id][index] = pool.get_new_blocks(1)[0]
                self.copied.append(block)

        tables = zip(self.get_block_ids(request.request_id), new_blocks.blocks, strict=True)
        block_ids = tuple(table[: len(table) - len(new)] for table, new in tables)
        self.edits.append(Edit(request.request_id, plan, block_ids, sources))

    def take_edits(self) -> list[Edit]:
        """Ends a step. Sources were held until now, so that none became a target within it."""
        edits, self.edits = self.edits, []
        self.block_pool.free_blocks(reversed(self.copied))
        self.copied = []
        return edits
