"""Starts real servers on loopback, and talks to them as users do."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
from oracle import TOKENS, Answer
from photos import MODEL, ONE_TILE
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent
BLOCK_SIZE = 32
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


class Server:
    def __init__(self, url, log):
        self.log = log
        self.http = httpx.Client(base_url=url, timeout=300)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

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

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [s.value for f in families for s in f.samples if s.name == f"vllm:{name}"]
        return value

    def count(self, name):
        (counts,) = self.http.post("/collective_rpc", json={"method": "pti_counts"}).json()[
            "results"
        ]
        return counts.get(name, 0)

    def empty_cache(self):
        """vLLM empties its prefix cache only when every block is free."""
        wait_for(lambda: self.http.post("/reset_prefix_cache").json()["success"], "blocks leaked")


def to_answer(response, index=0):
    choice = response.choices[index]
    logprobs = [token.logprob for token in choice.logprobs.content]
    return Answer(response.prompt_token_ids, choice.token_ids, logprobs)


def wait_for(condition, failure, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.1)


@contextmanager
def process(command, *args, env=None):
    """`command serve`, with its log and URL. Its whole process group ends with the block."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | (env or {})
    line = [BIN / command, "serve", *map(str, args), "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        child = subprocess.Popen(line, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            yield child, Path(log.name), f"http://127.0.0.1:{port}"
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            print(Path(log.name).read_text()[-6000:])


@contextmanager
def serve(command, *args, env=None, eager=True):
    args = [MODEL, *FLAGS, *args, *["--enforce-eager"] * eager]
    with process(command, *args, env=env) as (child, log, url):

        def ready():
            assert child.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health", timeout=1).is_success

        wait_for(ready, "the server did not start", 900)
        yield Server(url, log)


def failure_of(command, *args, env=None):
    """What a server that must not start prints."""
    with process(command, *args, env=env) as (child, log, _):
        assert child.wait(300) != 0
        return log.read_text()
