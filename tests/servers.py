"""Starts real servers on loopback, and talks to them as users do."""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import openai
import pytest
import torch
from oracle import TOKENS, Answer
from photos import MODEL, ONE_TILE
from prometheus_client.parser import text_string_to_metric_families

from vllm_pti.errors import PTIError
from vllm_pti.local_server import local_server

BIN = Path(sys.executable).parent
TESTS = Path(__file__).parent
BLOCK_SIZE = 32
API_KEY = "a-key"
FLAGS = [
    *("--dtype", "float32", "--block-size", str(BLOCK_SIZE), "--max-model-len", "1024"),
    *("--mm-processor-kwargs", json.dumps(ONE_TILE), "--enable-prompt-tokens-details"),
    *("--max-num-seqs", "16", "--max-num-batched-tokens", "512", "--skip-mm-profiling"),
    *("--host", "127.0.0.1"),
]
# The flags that the docs give for plain `vllm serve`, which also needs VLLM_PLUGINS=pti.
HOOK_FLAGS = [
    *("--scheduler-cls", "vllm_pti.engine.scheduler.PTIScheduler"),
    *("--worker-cls", "vllm_pti.engine.worker.PTIWorker"),
]


def with_paths(env, *folders):
    paths = [*folders, *filter(None, [(os.environ | env).get("PYTHONPATH")])]
    return env | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
V2 = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
if not torch.cuda.is_available():
    V2 = with_paths(V2 | {"TRITON_INTERPRET": "1"}, TESTS / "runner_v2")
# Two workers share the cores of one NUMA node, and talk on loopback.
TWO_WORKERS = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
TWO_WORKERS |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
HAS_V1 = version("vllm").startswith("0.32.")


class Server:
    def __init__(self, url, process, log):
        self.url, self.process, self.log = url, process, log
        self.http = httpx.Client(
            base_url=url, timeout=300, headers={"authorization": f"Bearer {API_KEY}"}
        )
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)

    def chat(self, messages, *, max_tokens=TOKENS, temperature=0, stream=False, **extra):
        return self.client.chat.completions.create(
            model=MODEL,
            messages=messages,
            max_tokens=max_tokens,
            temperature=temperature,
            logprobs=True,
            stream=stream,
            extra_body={"ignore_eos": True, "return_token_ids": True, **extra},
        )

    def answer(self, messages, **kwargs):
        return to_answer(self.chat(messages, **kwargs))

    def detect(self, messages, text, **fields):
        body = json.dumps({"model": MODEL, "messages": messages, "text": text, **fields})
        headers = {"content-type": "application/json"}
        return self.http.post("/v1/sadt/detect", content=body, headers=headers)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        name = name if name.startswith("vllm_pti_") else f"vllm:{name}"
        samples = [s for family in families for s in family.samples if s.name == name]
        (value,) = [s.value for s in samples if labels.items() <= s.labels.items()]
        return value

    def counts(self, name):
        """For each rank."""
        ranks = self.http.post("/collective_rpc", json={"method": "pti_counts"}).json()["results"]
        return [counts.get(name, 0) for counts in ranks]

    def count(self, name):
        (count,) = self.counts(name)
        return count

    def empty_cache(self):
        """vLLM empties its prefix cache only when every block is free."""
        wait_for(lambda: self.http.post("/reset_prefix_cache").json()["success"], "blocks leaked")


def to_answer(response, index=0):
    choice = response.choices[index]
    logprobs = [token.logprob for token in choice.logprobs.content]
    return Answer(response.prompt_token_ids, choice.token_ids, logprobs)


def program(name):
    """`.ci/run` installs these, so there a missing one fails."""
    if not (path := shutil.which(name)) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


def wait_for(condition, failure, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.1)


@contextmanager
def start(command, *args, env=None):
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})
    with tempfile.NamedTemporaryFile() as file:
        log = Path(file.name)
        try:
            with local_server([BIN / command, "serve", *args], log, env) as server:
                yield Server(*server, log)
        except PTIError as error:
            raise NoStart(log.read_text()) from error
        finally:
            print(log.read_text()[-40000:])


class NoStart(Exception):
    pass


def serve(command, *args, env=None, eager=True):
    return start(command, MODEL, *FLAGS, *args, *["--enforce-eager"] * eager, env=env)


def failure_of(command, *args, env=None):
    """What a server that must not start prints."""
    with pytest.raises(NoStart) as caught, start(command, *args, env=env):
        pass
    return str(caught.value)
