"""What the scheduler's hooks add to a step, with no model to hide it.

python benchmarks/scheduler.py
"""

import time
from copy import copy

import numpy as np
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_pti.engine.scheduler import PTIScheduler
from vllm_pti.offline import engine_args
from vllm_pti.order import Order
from vllm_pti.strengths import Strengths

BLOCK, BLOCKS, TOKENS = 32, 8000, 128
ORDER = Order(vectors="default", strengths=Strengths.both(0.5, 0.5))


def microseconds(config: VllmConfig, kind: type, steered: bool, requests: int, rows: int) -> float:
    """For each token of an answer, so that a steered request's extra step is paid for."""
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    cache = KVCacheConfig(BLOCKS, [], [KVCacheGroupSpec(["layer"], spec)])
    scheduler = kind(config, cache, StructuredOutputManager(config), block_size=BLOCK)
    params = SamplingParams(max_tokens=TOKENS, ignore_eos=True)
    params, hasher = ORDER.attach(params) if steered else params, get_request_block_hasher
    started = time.perf_counter()
    for name in map(str, range(requests)):
        images = [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(5, rows))]
        more = {"mm_features": images, "block_hasher": hasher(BLOCK, sha256)}
        scheduler.add_request(Request(name, [1] * (rows + 20), copy(params), None, **more))
    while scheduler.has_unfinished_requests():
        names = list((output := scheduler.schedule()).num_scheduled_tokens)
        sampled = [[9] * (not scheduler.requests[name].is_prefill_chunk) for name in names]
        places = {name: place for place, name in enumerate(names)}
        scheduler.update_from_output(output, ModelRunnerOutput(names, places, sampled))
    return 1e6 * (time.perf_counter() - started) / TOKENS


if __name__ == "__main__":
    init_none_hash(sha256)
    model, sizes = "HuggingFaceTB/SmolVLM-256M-Instruct", {"block_size": BLOCK, "max_num_seqs": 256}
    config = EngineArgs(model, **sizes, **engine_args()).create_engine_config()
    config.cache_config.num_gpu_blocks = BLOCKS
    print("| requests | image rows | stock, µs a step | none steered | all steered |")
    for requests, rows in [(1, 64), (16, 64), (160, 64), (16, 640)]:
        cases = (Scheduler, False), (PTIScheduler, False), (PTIScheduler, True)
        times = [[microseconds(config, *case, requests, rows) for case in cases] for _ in range(9)]
        print("", requests, rows, *np.median(times, 0).round().astype(int), "", sep=" | ")
