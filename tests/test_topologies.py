"""However an engine is laid out, it gives what transformers gives in one process."""

import os
import socket
import subprocess
from contextlib import contextmanager

import pytest
from photos import ask
from servers import BIN, HAS_V1, TESTS, TWO_WORKERS, V1, V2, with_paths
from tiny import CHAT, PTI

matrix, each_release = pytest.mark.matrix, pytest.mark.each_release

RUNNERS = {"V1": V1, "V2": V2} if HAS_V1 else {"V2": V2}
LAYOUTS = {
    "tensor": ("llava", ["--tensor-parallel-size", 2]),
    "replicated heads": ("one_kv_head", ["--tensor-parallel-size", 2]),
    "pipeline": ("llava", ["--pipeline-parallel-size", 2]),
    "pipeline with windows": ("gemma3", ["--pipeline-parallel-size", 2]),
}
MARKS = {
    ("replicated heads", "V2"): [matrix, each_release],
    ("pipeline with windows", "V2"): [matrix, each_release],
}


@pytest.mark.parametrize(
    "layout, runner",
    [
        pytest.param(layout, runner, marks=MARKS.get((layout, runner), matrix))
        for layout in LAYOUTS
        for runner in RUNNERS
    ],
)
def test_two_workers(tiny, layout, runner):
    family, flags = LAYOUTS[layout]
    model = tiny(family)
    # Stock runner V1 cannot run an eager pipeline on a CPU.
    eager = runner == "V2" or "pipeline" not in layout
    with model.serve(*flags, env=TWO_WORKERS | RUNNERS[runner], eager=eager) as server:
        model.assert_steers(server)
        model.assert_detects(server)
        assert len(server.counts("edits")) == 2 and min(server.counts("edits")) > 0
        assert server.counts("readings") == [0, 0]


@matrix
@each_release
def test_two_engines(tiny):
    model, flags = tiny("llava"), ["--data-parallel-size", 2]
    # vLLM 0.36 wants a NUMA node for each engine.
    numa = {} if HAS_V1 else {"VLLM_CPU_SIM_MULTI_NUMA": "1", "VLLM_CPU_OMP_THREADS_BIND": "auto"}
    with model.serve(*flags, env=TWO_WORKERS | numa) as server:
        model.assert_steers(server)
        for rank in "01":
            before = server.metric("prompt_tokens_total", engine=rank)
            server.http.headers["X-data-parallel-rank"] = rank
            model.assert_detects(server)
            assert server.metric("prompt_tokens_total", engine=rank) > before


ASYNC_ON_A_CPU = """
import runner_v2.sitecustomize
from vllm.platforms.cpu import CpuPlatform

stock = CpuPlatform.check_and_update_config

def keep_async(config):
    stock(config)
    config.scheduler_config.async_scheduling = True

CpuPlatform.check_and_update_config = staticmethod(keep_async)
"""


@matrix
@each_release
def test_async_scheduling(tiny, tmp_path):
    """As on a GPU, the step with the edit is queued before the one before it has ended."""
    model, env = tiny("llava"), V2
    if "TRITON_INTERPRET" in V2:
        (tmp_path / "sitecustomize.py").write_text(ASYNC_ON_A_CPU)
        env = with_paths(V2, tmp_path, TESTS)
    with model.serve("--async-scheduling", env=env) as server:
        config = server.http.get("/server_info", params={"config_format": "json"}).json()
        assert config["vllm_config"]["scheduler_config"]["async_scheduling"]
        model.assert_steers(server)
        model.assert_detects(server)


@contextmanager
def second_node(flags, env):
    command = [BIN / "vllm-pti", "serve", *flags, "--node-rank", 1, "--headless"]
    with subprocess.Popen(list(map(str, command)), env=os.environ | env) as process:
        try:
            yield
        finally:
            process.terminate()


@matrix
@pytest.mark.parametrize("split", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_nodes(tiny, split):
    """Both are on this machine, but a step reaches the second one as it would a far one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    model, flags = tiny("llava"), [split, 2, "--nnodes", 2, *master]
    env = TWO_WORKERS | V2
    with second_node(model.flags(*flags), env), model.serve(*flags, env=env) as server:
        model.assert_steers(server)
        model.assert_detects(server)


# On a CPU, stock vLLM calls a method that only a GPU's artefact has, and so compiles again.
WARM_ON_A_CPU = """
import torch

stock = torch.compiler.load_compiled_function

def load(*args, **kwargs):
    loaded = stock(*args, **kwargs)
    loaded._artifacts.compiled_fn.finalize_loading = lambda config: None
    return loaded

torch.compiler.load_compiled_function = load
"""


@matrix
@pytest.mark.parametrize("runner", RUNNERS)
def test_compiled_from_a_cold_cache_and_a_warm_one(tiny, runner, tmp_path):
    model, env = tiny("llava"), RUNNERS[runner] | {"VLLM_CACHE_ROOT": str(tmp_path)}
    if "TRITON_INTERPRET" in V2:
        shim = "import runner_v2.sitecustomize" * (runner == "V2") + WARM_ON_A_CPU
        (tmp_path / "sitecustomize.py").write_text(shim)
        env = with_paths(env, tmp_path, TESTS)
    for is_warm in (False, True):
        with model.serve(env=env, eager=False) as server:
            assert ("Directly load AOT compilation" in server.log.read_text()) == is_warm
            model.assert_steers(server)
            model.assert_detects(server)
            model.assert_steers(server)


@pytest.mark.parametrize(
    "runner", [pytest.param(runner, marks=[matrix] * (runner == "V1")) for runner in RUNNERS]
)
@each_release
def test_a_users_logits_processor_sees_steered_logits(tiny, runner):
    model, env = tiny("llava"), with_paths(RUNNERS[runner], TESTS)
    with model.serve("--logits-processors", f"odd_tokens:For{runner}", env=env) as server:
        tokens = server.answer(CHAT, pti=PTI).tokens
        best = 2 * model.oracle.choices(CHAT, PTI, tokens[:-1])[:, 1::2].argmax(1) + 1
        assert tokens == best.tolist() != model.oracle.answer(CHAT, PTI).tokens
        model.assert_detects(server)

        # Runner V2 has room for only so many of these, and raises in the worker.
        many = list(range(1, 2000))
        for fields in (
            {"logit_bias": dict.fromkeys(many, 1)},
            {"allowed_token_ids": many},
            {"stop_token_ids": many[:200], "min_tokens": 1},
            {"bad_words": [" ".join(f"word{n}" for n in range(600))]},
        ):
            body = {"messages": ask(), "max_tokens": 2, "pti": PTI, **fields}
            status = server.http.post("/v1/chat/completions", json=body).status_code
            assert status == (400 if runner == "V2" else 200), fields.keys()
        assert server.answer(CHAT, pti=PTI).tokens == tokens
