"""Plain and steered requests together, on both model runners, with room and without."""

import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import DIRECTIONS
from photos import ask
from readings import SIGNALS, TEXT, WORDS, assert_agrees
from servers import BLOCK_SIZE, HOOK_FLAGS, V1, V2, serve, to_answer, wait_for

TOKENS = 24
# The image takes three blocks. The text row is in the fourth, and every answer needs a fifth.
CHAT = ask(text="Describe this image in detail. " + "Say what you see. " * 6)
MIX = [None, *(dict(zip(DIRECTIONS, row, strict=True)) for row in torch.eye(4).mul(0.5).tolist())]
MIX += [dict.fromkeys(DIRECTIONS, 0.3), MIX[-1], None]

# A request needs five blocks, and vLLM keeps one. A chunk is not a whole number of blocks.
TIGHT = ["--num-gpu-blocks-override", 10, "--max-model-len", 192]
TIGHT += ["--long-prefill-token-threshold", 27, "--max-num-batched-tokens", 80]
ENGINES = {
    "V1, compiled": (V1, [], False),
    "V1, chunked in a tiny pool": (V1, TIGHT, True),
    "V2": (V2, [], True),
    "V2, chunked in a tiny pool": (V2, TIGHT, True),
}
QUICK = "V1, chunked in a tiny pool"


@pytest.fixture(scope="module")
def alone(oracle):
    answers = [oracle.answer(CHAT, pti, tokens=TOKENS) for pti in MIX]
    assert 4 * BLOCK_SIZE - TOKENS + 1 < len(answers[0].prompt) < 4 * BLOCK_SIZE
    assert all(answers[one] != answers[other] for one in range(6) for other in range(one))
    return answers


@pytest.fixture(scope="module")
def read(oracle):
    return {index: list(oracle.read(CHAT, TEXT, WORDS, MIX[index])) for index in (0, 5)}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.matrix] * (name != QUICK)) for name in ENGINES],
)
def server(request, alone, vectors_file):
    """Plain `vllm serve`, with the documented flags."""
    env, flags, eager = ENGINES[request.param]
    config = json.dumps({"pti": {"vectors": [os.fspath(vectors_file)]}})
    flags = [*HOOK_FLAGS, "--additional-config", config, *flags]
    with serve("vllm", *flags, env=env | {"VLLM_PLUGINS": "pti"}, eager=eager) as server:
        log = server.log.read_text()
        assert ("Using V2 Model Runner" in log) == (env is V2)
        assert ("CompilationMode.NONE" in log) == eager
        server.tight = "tiny" in request.param
        yield server


def together(server, order):
    def send(place):
        time.sleep(0.03 * place)
        return server.chat(CHAT, pti=MIX[order[place]], max_tokens=TOKENS)

    with ThreadPoolExecutor(len(order)) as pool:
        return list(pool.map(send, range(len(order))))


@pytest.mark.parametrize("first", [0, 5], ids=["plain first", "steered first"])
def test_each_request_in_a_mixed_batch_gets_the_answer_it_gets_alone(server, alone, first):
    order = random.Random(first).sample(range(len(MIX)), len(MIX))
    order.sort(key=lambda index: index != first)
    server.empty_cache()
    names = ("prefix_cache_hits_total", "num_preemptions_total", "iteration_tokens_total_count")

    def counters():
        return [*map(server.metric, names), server.count("blocks_copied"), server.count("edits")]

    before = counters()
    responses = together(server, order)
    hits, preemptions, steps, copied, edits = (
        b - a for a, b in zip(before, counters(), strict=True)
    )

    assert list(map(to_answer, responses)) == [alone[index] for index in order]
    assert hits > 0 and copied > 0
    steered = sum(pti is not None for pti in MIX)
    if server.tight:
        assert preemptions > 0 and edits >= steered
    else:
        assert steps < 3 * TOKENS, "the requests did not share their steps"
        assert (preemptions, edits, copied) == (0, steered, 3 * steered)
        assert hits == (len(MIX) - 1) * 3 * BLOCK_SIZE
    server.empty_cache()


def test_a_request_that_is_preempted_in_mid_answer_is_edited_again(server, alone):
    edits, preemptions = server.count("edits"), server.metric("num_preemptions_total")
    with server.chat(CHAT, pti=MIX[5], max_tokens=60, stream=True) as stream:
        chunks = [next(stream), next(stream)]
        server.http.post("/reset_prefix_cache", params={"reset_running_requests": True})
        chunks += stream
    tokens = [token for chunk in chunks[1:] for token in chunk.choices[0].token_ids]
    assert server.metric("num_preemptions_total") == preemptions + 1
    assert server.count("edits") == edits + 2
    assert tokens[:TOKENS] == alone[5].tokens


def test_readings_equal_the_oracles_on_a_cold_cache_and_a_warm_one(server, alone, read):
    def detect(pti):
        return server.detect(CHAT, TEXT, pti=pti, objects=WORDS, **SIGNALS).json()

    server.empty_cache()
    assert_agrees(detect(MIX[5]), read[5])
    with ThreadPoolExecutor(3) as pool:
        chat = pool.submit(server.answer, CHAT, pti=MIX[1], max_tokens=TOKENS)
        for index, report in zip(read, pool.map(detect, [MIX[i] for i in read]), strict=True):
            assert_agrees(report, read[index])
        assert chat.result() == alone[1]
    assert server.count("readings") == 0


def test_without_a_detector_the_default_method_is_refused_with_its_cure(server):
    response = server.http.post("/v1/chat/completions", json={"messages": CHAT, "sadt": "mitigate"})
    assert response.status_code == 400 and "vllm-pti calibrate" in response.text


def test_aborts_free_every_block(server, alone):
    streams = [server.chat(CHAT, pti=pti, max_tokens=60, stream=True) for pti in MIX[:4]]
    finished = server.metric("generation_tokens_total")
    next(streams[0])
    for stream in streams:
        stream.close()
    wait_for(lambda: not server.metric("num_requests_running"), "requests are still running")
    server.empty_cache()
    assert server.metric("generation_tokens_total") - finished < 4 * 60
    assert server.answer(CHAT, pti=MIX[5], max_tokens=TOKENS) == alone[5]
