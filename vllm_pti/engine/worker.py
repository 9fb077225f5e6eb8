"""Edits the KV cache before a step's forward pass, outside compiled code and CUDA graphs."""

import time
from collections import Counter
from typing import Any

# First, as vLLM would: its CPU worker adapts modules that the other imports bind.
from vllm_pti.engine.platform import Worker  # isort: skip

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_pti.engine.decoder import Decoder
from vllm_pti.engine.edits import Edit, batch
from vllm_pti.engine.layers import Group, edited_rows, open_cache
from vllm_pti.engine.names import require, uses_v2
from vllm_pti.engine.readings import Readings
from vllm_pti.engine.startup import start
from vllm_pti.errors import PTIError
from vllm_pti.memory import trim_regularly


class PTIWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.catalog = start(vllm_config)
        require("worker class", Worker)
        super().__init__(vllm_config, *args, **kwargs)
        self.is_v2 = uses_v2(vllm_config)
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()
        self.reported: Counter[str] = Counter()
        self.readings = Readings(lambda: Decoder(self.get_model(), self.groups))
        self.last_edit: Edit | None = None
        if current_platform.is_cpu():
            trim_regularly()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        require("runner V2" if self.is_v2 else "runner V1", self.model_runner)
        files = np.stack([vectors.directions for vectors in self.catalog.files.values()])
        if not np.array_equal(files, get_world_group().broadcast_object(files)):
            raise PTIError("The vectors files differ between machines. Give each the same ones.")
        with torch.inference_mode():
            for index, group in enumerate(kv_cache_config.kv_cache_groups):
                if names := group.layer_names:
                    cache = open_cache(self.vllm_config, names, files)
                    spec: Any = getattr(group, "kv_cache_spec", group)  # 0.36 has no spec.
                    self.groups[index] = Group(names, spec.block_size, cache)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if edits := getattr(scheduler_output, "pti_edits", None):
            started = time.perf_counter_ns()
            self._apply(edits)
            self.counts["edit_ns"] += time.perf_counter_ns() - started
        if self.readings.unfinished:
            self.readings.drop(scheduler_output.finished_req_ids)
        if chunks := getattr(scheduler_output, "pti_chunks", None):
            with self.readings.take(chunks, self.model_runner):
                return super().execute_model(scheduler_output)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()
    def _apply(self, edits: list[Edit]) -> None:
        self.counts["edits"] += len(edits)
        self.last_edit = edits[-1]
        for group, (_, block_size, cache) in self.groups.items():
            jobs = batch(edits, group, block_size, cache.block_size)
            cache.edit(jobs)
            copied = int((jobs.source != jobs.target).sum())
            self.counts.update(blocks_copied=copied, blocks_in_place=len(jobs.source) - copied)
        if self.is_v2:
            runner: Any = self.model_runner
            for edit in edits:
                index = runner.req_states.req_id_to_index[edit.request_id]
                runner.block_tables.append_block_ids(index, edit.block_ids, overwrite=True)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """Lets a seeded request pause its prefill, as every steered one does.

        Runner V1 samples for an unfinished prefill too, and then rewinds the request's generator.
        A CPU generator cannot be rewound, and trying ends the engine, so it sits that step out.
        """
        if self.is_v2 or not current_platform.is_cpu():
            return super().sample_tokens(*args, **kwargs)
        runner: Any = self.model_runner
        generators, unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        resting = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        output = super().sample_tokens(*args, **kwargs)
        generators.update(resting)
        return output

    def pti_reading(self, probe_id: str) -> bytes | None:
        """Hands a probe's reading over, once, for `collective_rpc`."""
        return self.readings.collect(probe_id)

    def pti_edited_rows(self) -> bytes:
        """The cache of the request that was edited last, until its blocks are used again."""
        assert self.last_edit
        return edited_rows(self.vllm_config, self.groups, self.last_edit)

    def pti_counts(self) -> dict[str, int]:
        """Edits, their time and their blocks since start-up, and the readings now held."""
        return dict(self.counts, readings=len(self.readings))

    def pti_new_counts(self) -> dict[str, int]:
        """Those since the last call."""
        new, self.reported = self.counts - self.reported, self.counts.copy()
        return dict(new)
