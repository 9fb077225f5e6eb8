"""The vLLM releases that were tested, and the private names that the hooks rely on.

An override of a method that vLLM has renamed would never run, and nothing would say so.
"""

from importlib.metadata import version
from operator import attrgetter
from typing import Any

from vllm_pti.errors import PTIError

RELEASES = ("0.32", "0.36")

# By the object that has them. "a|b" is a name that differs between releases.
NAMES = {
    "scheduler class": "_free_request _reserve_prefill_lookahead|_clip_prefill_chunk_end",
    "scheduler": "encoder_cache_mismatch_reqs requests",
    "KV cache manager": "allocate_slots cache_blocks get_computed_blocks get_block_ids "
    "coordinator.scheduler_block_size coordinator.single_type_managers "
    "block_pool.is_block_writable block_pool.evict_blocks block_pool.get_new_blocks "
    "block_pool.free_blocks block_pool.get_num_free_blocks "
    "block_pool.cache_full_blocks block_pool.hash_block_size enable_caching",
    "KV cache group's manager": "req_to_blocks block_size",
    "request": "_all_token_ids block_hashes mm_features resumable",
    "worker class": "execute_model initialize_from_config sample_tokens",
    "runner V1": "input_batch.generators discard_request_mask.np "
    "cudagraph_dispatcher.keys_initialized",
    "runner V2": "req_states.req_id_to_index block_tables.append_block_ids "
    "cudagraph_manager._graphs_captured",
    "attention layer": "kv_cache kv_cache_dtype kv_sharing_target_layer_name _k_scale "
    "sliding_window attn_backend.forward_includes_kv_cache_update impl.do_kv_cache_update "
    "impl.scale",
    "engine client": "engine_core.call_utility_all_async renderer.process_for_engine_async "
    "output_processor.has_unfinished_requests",
}


def check_version() -> None:
    if not version("vllm").startswith(tuple(f"{release}." for release in RELEASES)):
        raise PTIError(f"vllm-pti needs vLLM {' or '.join(RELEASES)}, not {version('vllm')}.")


def uses_v2(config: Any) -> bool:
    return getattr(config, "use_v2_model_runner", True)  # vLLM 0.36 has no other runner.


def require(kind: str, owner: Any) -> None:
    for name in NAMES[kind].split():
        if not any(has(owner, path) for path in name.split("|")):
            raise PTIError(f"In vLLM {version('vllm')}, the {kind} lacks {name}: it cannot steer.")


def has(owner: Any, path: str) -> bool:
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True
