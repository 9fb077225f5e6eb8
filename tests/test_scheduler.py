"""Drives vLLM's real schedulers with random traffic, and follows every cached row by name.

No model runs here. A row is (the prompt up to it, the edits that it had, the steering that it
was computed under), so a row that is shared, skipped or steered twice is seen at once.
"""

import random
from collections import Counter, deque
from copy import copy

import pytest
import torch
from photos import MODEL
from servers import HAS_V1
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from vllm_pti.engine.edits import batch
from vllm_pti.engine.scheduler import PTIScheduler
from vllm_pti.offline import engine_args
from vllm_pti.order import Order
from vllm_pti.strengths import Strengths

pytestmark = pytest.mark.each_release

BLOCK, KERNEL_BLOCK, ANSWER_TOKEN = 16, 8, 9
# The window of each KV cache group.
GROUPS = {"full": [None], "window": [24], "both": [24, None]}
IS_EMBED = torch.tensor([False, *[True] * 12, False, *[True] * 20, False])


@pytest.fixture(scope="module")
def config(vectors_file):
    init_none_hash(sha256)
    args = EngineArgs(MODEL, max_model_len=256, block_size=BLOCK, **engine_args(vectors_file))
    return args.create_engine_config()


def cache_group(window):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
    slides = {"sliding_window": window} if window else {}
    if HAS_V1:
        spec = kv.SlidingWindowSpec if window else kv.FullAttentionSpec
        return kv.KVCacheGroupSpec([str(window)], spec(**shape, **slides))
    manager = SlidingWindowManager if window else FullAttentionManager
    layer = manager.layer_config(kv.AttentionSpec(**shape), **slides)
    return kv.KVCacheGroup.from_layers({str(window): layer})


def build(config, blocks, windows, **settings):
    config = copy(config)
    config.cache_config.num_gpu_blocks = blocks
    for name, value in settings.items():
        setattr(config.scheduler_config, name, value)
    return PTIScheduler(
        vllm_config=config,
        kv_cache_config=kv.KVCacheConfig(blocks, [], list(map(cache_group, windows))),
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK,
    )


def random_request(rng, number, is_beam):
    """Prompts are drawn from so few pieces that they share long prefixes."""
    tokens, images = [1] * rng.choice([1, 15]), []
    pictures = rng.choices([100, 200], k=rng.choice([0, 1, 1, 1, 2]))
    for image in [100] if is_beam else pictures:
        position = PlaceholderRange(len(tokens), len(IS_EMBED), IS_EMBED)
        images.append(MultiModalFeatureSpec(None, "image", str(image), position))
        tokens += [image] * len(IS_EMBED)
    tokens += [2] * (rng.choice([3, 14]) if is_beam else rng.randrange(20))
    length, strength = len(tokens), rng.choice([1, 2] if is_beam else [0, 1, 2, 3])
    tokens += [ANSWER_TOKEN] * rng.choice([12, 20, 30] if is_beam else [0, 0, 20])
    search = rng.choice(["a", "b"]) if is_beam else None

    params = SamplingParams(max_tokens=1 if is_beam else rng.randrange(1, 30), ignore_eos=True)
    if strength:
        strengths = Strengths.both(strength, 0)
        order = Order(vectors="default", strengths=strengths, prompt_length=length, search=search)
        params = order.attach(params)
    request = Request(
        str(number),
        tokens,
        params,
        None,
        mm_features=images,
        priority=rng.randrange(3),
        block_hasher=get_request_block_hasher(BLOCK, sha256),
    )
    image_rows = {
        image.mm_position.offset + int(row) for image in images for row in IS_EMBED.nonzero()
    }
    tokens = tokens + [ANSWER_TOKEN] * params.max_tokens

    def row(position, computed):
        """What attention must find at `position`, in a step that starts at `computed`."""
        if not (strength and images) or computed < length - 1:
            return tokens[: position + 1], [], None
        edits = [("text", strength)] * (position == length - 2)
        edits += [("image", strength)] * (position in image_rows)
        under = strength, length, search
        return tokens[: position + 1], edits, under if position >= length - 1 else None

    return request, row


class Ledger:
    """Keeps one group's block tables as the model runners do, and checks what each step reads."""

    def __init__(self, scheduler, group, window, slots, rows):
        self.scheduler, self.group, self.window = scheduler, group, window or 1000
        self.slots, self.rows, self.tables, self.events = slots, rows, {}, Counter()
        self.blocks = scheduler.kv_cache_manager.block_pool.blocks

    def edit(self, edits):
        jobs = batch(edits, self.group, BLOCK, KERNEL_BLOCK)
        assert len(set(jobs.target)) == len(jobs.target)
        assert not set(jobs.target) & set(jobs.source[jobs.source != jobs.target])
        for source, target, _, text_row, image_rows, strengths in zip(*jobs, strict=True):
            block = self.blocks[target * KERNEL_BLOCK // BLOCK]
            assert block.ref_cnt == 1 and block.block_hash is None
            self.events["in place" if source == target else "copied"] += 1
            for row in range(KERNEL_BLOCK):
                tokens, edits, *rest = self.slots.get(source * KERNEL_BLOCK + row, ([], [], None))
                edits = edits + [("text", strengths[1, 0])] * int(row == text_row)
                edits = edits + [("image", strengths[0, 0])] * int(image_rows[row])
                self.slots[target * KERNEL_BLOCK + row] = tokens, edits, *rest

    def step(self, output):
        if edits := getattr(output, "pti_edits", []):
            self.edit(edits)
        if self.scheduler.is_v2:
            self.tables |= {edit.request_id: list(edit.block_ids[self.group]) for edit in edits}
        starts, cached = {}, output.scheduled_cached_reqs
        for new in output.scheduled_new_reqs:
            self.tables[new.req_id] = list(new.block_ids[self.group])
            starts[new.req_id] = new.num_computed_tokens
            self.events["hit"] += new.num_computed_tokens > 0
            plan = self.scheduler.manager.plans.get(new.req_id)
            self.events["beam"] += bool(plan and new.num_computed_tokens > plan.boundary)
        for index, name in enumerate(cached.req_ids):
            kept = [] if HAS_V1 and name in cached.resumed_req_ids else self.tables[name]
            added = cached.new_block_ids[index]
            self.tables[name] = kept + (list(added[self.group]) if added else [])
            starts[name] = cached.num_computed_tokens[index]
        self.events["preempted"] += len(output.preempted_req_ids)

        def rows(name, first):
            for position in range(first, starts[name] + output.num_scheduled_tokens[name]):
                slot = self.tables[name][position // BLOCK] * BLOCK + position % BLOCK
                yield position, slot

        for name, start in starts.items():
            for position, slot in rows(name, start):
                self.slots[slot] = *self.rows[name](position, position), self.group
        for name, start in starts.items():
            last = start + output.num_scheduled_tokens[name] - 1
            for position, slot in rows(name, max(0, start - self.window + 1)):
                due = *self.rows[name](position, last), self.group
                assert self.slots.get(slot) == due, f"request {name} reads a wrong row"
                block = self.blocks[slot // BLOCK]
                if (due[1] or due[2]) and not self.scheduler.manager.plans[name].search:
                    assert block.ref_cnt <= 1 and block.block_hash is None
        names = list(starts)
        sampled = [
            [ANSWER_TOKEN] * (not self.scheduler.requests[n].is_prefill_chunk) for n in names
        ]
        places = [{name: i for i, name in enumerate(names)}] * HAS_V1
        return ModelRunnerOutput(names, *places, sampled)


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("runner", ["V1", "V2"] if HAS_V1 else ["V2"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_every_request_reads_its_own_rows_and_no_block_leaks(
    config, policy, is_async, runner, groups
):
    events, windows = Counter(), GROUPS[groups]
    for seed in range(12):
        rng = random.Random(seed)
        blocks = rng.choice([11, 14, 20, 200]) * len(windows)
        scheduler = build(
            config,
            blocks,
            windows,
            policy=policy,
            async_scheduling=is_async,
            long_prefill_token_threshold=rng.choice([0, 7, 16, 50]),
        )
        assert isinstance(scheduler, AsyncScheduler) == is_async
        scheduler.is_v2 = scheduler.use_v2_model_runner = runner == "V2"
        slots, rows, in_flight, requests = {}, {}, deque(), []
        ledgers = [Ledger(scheduler, *group, slots, rows) for group in enumerate(windows)]
        for _ in range(5000):
            while len(requests) < 25 and rng.random() < (0.1 if seed % 2 else 0.4):
                number, is_beam = len(requests), seed % 2 and rng.random() < 0.8
                request, rows[str(number)] = random_request(rng, number, is_beam)
                requests.append(request)
                scheduler.add_request(request)
            if requests and rng.random() < 0.03:
                aborted = rng.choice(requests).request_id
                scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
            output = scheduler.schedule()
            *_, answers = [ledger.step(output) for ledger in ledgers]
            in_flight.append((output, answers))
            if len(in_flight) > is_async:
                scheduler.update_from_output(*in_flight.popleft())
            if len(requests) == 25 and not scheduler.has_unfinished_requests():
                break
        ends = {RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_LENGTH_CAPPED}
        assert {request.status for request in requests} <= ends
        assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == blocks - 1
        assert not scheduler.manager.plans
        events += ledgers[0].events
    assert events.keys() == {"hit", "beam", "copied", "in place", "preempted"}
