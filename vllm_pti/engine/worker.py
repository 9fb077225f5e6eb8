"""Edits the KV cache before a step's forward pass, outside compiled code and CUDA graphs."""

from collections import Counter
from typing import Any

# First, as vLLM would: its CPU worker adapts modules that the other imports bind.
from vllm_pti.engine.platform import Worker  # isort: skip

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_pti.engine.edits import Edit, batch
from vllm_pti.engine.frames import with_stack_room
from vllm_pti.engine.readings import Readings
from vllm_pti.engine.startup import start
from vllm_pti.engine.taps import Decoder
from vllm_pti.errors import PTIError
from vllm_pti.paged_cache import PagedCache


class PTIWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.catalog = start(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)
        # By KV cache group: the scheduler's block size, and this rank's layers.
        self.groups: dict[int, tuple[int, PagedCache]] = {}
        self.counts: Counter[str] = Counter()
        self.readings = Readings(lambda: Decoder(self.get_model(), self.kv_layers, self.groups))

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_from_config(kv_cache_config)
        self.kv_layers = [group.layer_names for group in kv_cache_config.kv_cache_groups]
        with torch.inference_mode():
            self.groups = {
                index: (group.kv_cache_spec.block_size, self._open_cache(group.layer_names))
                for index, group in enumerate(kv_cache_config.kv_cache_groups)
                if group.layer_names
            }

    def _open_cache(self, names: list[str]) -> PagedCache:
        layers = [self.compilation_config.static_forward_context[name] for name in names]
        files = np.stack([vectors.directions for vectors in self.catalog.files.values()])
        heads = self.model_config.get_num_kv_heads(self.parallel_config)
        for name, layer in zip(names, layers, strict=True):
            cache = layer.kv_cache
            if layer.kv_sharing_target_layer_name:
                raise PTIError(f"vllm-pti does not work with {name}, which shares its KV cache.")
            if layer.attn_backend.forward_includes_kv_cache_update or (
                cache.shape[1::2] != (heads, 2 * files.shape[-1]) or cache.itemsize < 2
            ):
                raise PTIError(
                    f"vllm-pti cannot edit {name}'s {cache.dtype} cache of shape "
                    f"{list(cache.shape)} on --attention-backend {layer.attn_backend.get_name()}."
                )

        # Ranks split the KV heads between them, or replicate them if there are too few.
        ranks, total_heads = self.parallel_config.tensor_parallel_size, files.shape[-2]
        first = get_tensor_model_parallel_rank() * total_heads // ranks
        mine = files[:, :, list(map(extract_layer_index, names)), first : first + heads]
        directions = torch.from_numpy(mine).unflatten(1, (2, 2)).transpose(2, 3)

        def write(index: int, keys: Tensor, values: Tensor, slots: Tensor) -> None:
            layer = layers[index]
            layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slots)

        return PagedCache([layer.kv_cache for layer in layers], directions, write)

    @with_stack_room
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if edits := getattr(scheduler_output, "pti_edits", None):
            self._apply(edits)
        if self.readings.unfinished:
            self.readings.drop(scheduler_output.finished_req_ids)
        if chunks := getattr(scheduler_output, "pti_chunks", None):
            with self.readings.take(chunks, self.model_runner):
                return super().execute_model(scheduler_output)
        return super().execute_model(scheduler_output)

    @torch.inference_mode()
    def _apply(self, edits: list[Edit]) -> None:
        self.counts["edits"] += len(edits)
        for group, (block_size, cache) in self.groups.items():
            jobs = batch(edits, group, block_size, cache.block_size)
            cache.edit(jobs)
            copied = int((jobs.source != jobs.target).sum())
            self.counts.update(blocks_copied=copied, blocks_in_place=len(jobs.source) - copied)
        if self.use_v2_model_runner:
            runner: Any = self.model_runner
            for edit in edits:
                index = runner.req_states.req_id_to_index[edit.request_id]
                runner.block_tables.append_block_ids(index, edit.block_ids, overwrite=True)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """Lets a seeded request pause its prefill, as every steered one does.

        Runner V1 samples for an unfinished prefill too, and then rewinds the request's generator.
        A CPU generator cannot be rewound, and trying ends the engine, so it sits that step out.
        """
        if self.use_v2_model_runner or not current_platform.is_cpu():
            return super().sample_tokens(*args, **kwargs)
        runner: Any = self.model_runner
        generators, unfinished = runner.input_batch.generators, runner.discard_request_mask.np
        resting = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        output = super().sample_tokens(*args, **kwargs)
        generators.update(resting)
        return output

    def pti_reading(self, probe_id: str) -> bytes | None:
        """Hands a probe's reading over, once, for `collective_rpc`."""
        return self.readings.finished.pop(probe_id, None)

    def pti_counts(self) -> dict[str, int]:
        """Edits and blocks since start-up, and the readings now held, for `collective_rpc`."""
        return dict(self.counts, readings=len(self.readings))
