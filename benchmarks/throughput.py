"""Steered throughput over HTTP, against stock vLLM and against transformers.

    python benchmarks/throughput.py [--rounds 8] [--tokens 128] [-- FLAGS FOR BOTH VLLM SERVERS]

The servers start together, so that none gets the machine's memory first, and then take turns. In
each round they all get the same images, which none has seen. Each steered request has its own
strengths.
"""

import base64
import io
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click
import httpx
import numpy as np
import skimage.data
from PIL import Image

from vllm_pti.catalog import shipped
from vllm_pti.contrasts import PROMPT
from vllm_pti.local_server import CPU_ENV, LocalServer, local_server
from vllm_pti.memory import KEEP_FREED_MEMORY

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAGS = [MODEL, "--host", "127.0.0.1", "--block-size", "32"]
FLAGS += ["--mm-processor-kwargs", '{"do_image_splitting": false}']
ENV = {
    **CPU_ENV,
    "VLLM_NO_USAGE_STATS": "1",
    # Page faults otherwise differ between two processes by more than steering costs.
    **KEEP_FREED_MEMORY,
}

WARM_UP_ROUNDS = 2
# A connection that idles through the other servers' turns would time out.
CLIENT = httpx.Client(timeout=3600, headers={"connection": "close"})


def send(server: LocalServer, body: dict) -> int:
    answer = CLIENT.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status().json()
    if "pti" in body and not answer["pti"]["applied"]:
        raise click.ClickException(f"A request was not steered: {answer['pti']}")
    return answer["usage"]["completion_tokens"]


def tokens_per_second(server: LocalServer, bodies: list[dict]) -> float:
    """With all of the requests sent at once."""
    time.sleep(1.5)  # The server before this one polls for a second after its last step.
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        tokens = sum(pool.map(partial(send, server), bodies))
    return tokens / (time.perf_counter() - started)


def new_request(rng: np.random.Generator, tokens: int) -> dict:
    """A random crop of a photograph, so that no cache knows it."""
    pixels = getattr(skimage.data, rng.choice(["cat", "coffee", "astronaut", "rocket"]))()
    top, bottom, left, right = rng.integers(1, 40, 4)
    jpeg = io.BytesIO()
    Image.fromarray(pixels[top:-bottom, left:-right]).save(jpeg, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    return {
        "model": MODEL,
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": tokens,
        "ignore_eos": True,
        "pti": {"lambda_k": rng.uniform(0.01, 0.1), "lambda_v": rng.uniform(0.05, 0.3)},
    }


def ratio(steered: list[float], other: list[float]) -> dict:
    """The geometric mean of the rounds' ratios, with a 95% bootstrap interval."""
    logs = np.log(np.divide(steered[: len(other)], other))
    means = np.random.default_rng(0).choice(logs, (10_000, len(logs))).mean(1)
    mean, low, high = np.exp([logs.mean(), *np.percentile(means, [2.5, 97.5])]).round(3).tolist()
    return {"ratio": mean, "interval": [low, high] if len(logs) > 1 else None}


@click.command(help=__doc__)
@click.option("--rounds", default=8)
@click.option("--transformers-rounds", default=1, help="It is slow, and its gap is wide.")
@click.option("--clients", default=16)
@click.option("--tokens", default=128)
@click.argument("flags", nargs=-1)
def main(rounds: int, transformers_rounds: int, clients: int, tokens: int, flags: tuple) -> None:
    bin_folder, baseline = (
        Path(sys.executable).parent,
        Path(__file__).with_name("transformers_server.py"),
    )
    commands = {
        "stock": [bin_folder / "vllm", "serve", *FLAGS, *flags],
        "steered": [bin_folder / "vllm-pti", "serve", *FLAGS, *flags],
        "transformers": [sys.executable, baseline, shipped(MODEL)["paper"]],
    }
    rng, speeds = np.random.default_rng(0), {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as logs, ExitStack() as stack, ThreadPoolExecutor() as pool:
        starts = [local_server(commands[n], Path(logs, n), ENV | os.environ) for n in commands]
        servers = dict(zip(commands, pool.map(stack.enter_context, starts), strict=True))
        for number in range(-WARM_UP_ROUNDS, rounds):
            steered = [new_request(rng, tokens) for _ in range(clients)]
            plain = [{key: body[key] for key in body.keys() - {"pti"}} for body in steered]
            turns = [("stock", plain), ("steered", steered)][:: 1 if number % 2 else -1]
            if -1 <= number < transformers_rounds:
                turns.append(("transformers", steered[:1] if number < 0 else steered))
            for name, bodies in turns:
                speed = tokens_per_second(servers[name], bodies)
                speeds[name] += [round(speed, 2)] * (number >= 0)
                click.echo(f"round {number + 1}, {name}: {speed:.1f} tokens/s", err=True)
    ratios = {
        f"steered / {n}": ratio(speeds["steered"], speeds[n]) for n in ("stock", "transformers")
    }
    click.echo(json.dumps({"tokens per second": speeds, **ratios}))


if __name__ == "__main__":
    main()
