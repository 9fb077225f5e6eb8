"""Mixed traffic, disconnects and bad requests, on a server with a tiny cache. A fault exits with 1.

    python benchmarks/soak.py [--minutes 30]

It starts its own server, on loopback and in float32.
"""

import json
import os
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import median
from tempfile import gettempdir
from threading import Event
from typing import Any

import click
import httpx
import psutil

from vllm_pti.bench.chats import Chats, find_photos
from vllm_pti.cli.options import FOLDER, unwind_on_signals
from vllm_pti.local_server import CPU_ENV, local_server

CLIENTS, BLOCKS, SAMPLES, ALLOWED_GROWTH_MB = 8, 24, 180, 100
FLAGS = "--dtype=float32 --enforce-eager --block-size=32 --max-model-len=512 --skip-mm-profiling"
FLAGS += f" --num-gpu-blocks-override={BLOCKS} --mm-processor-cache-gb=0.05"
QUESTIONS = ["Describe this image.", "Describe the dog and the laptop.", "What is in it? " * 9]
PROBES = [False, True, {"scale": -0.5}]
BAD = [
    {"pti": {"scale": 99}},
    {"pti": {"vectors": "no such"}},
    {"sadt": {"rounds": -1}},
    {"max_tokens": 10**6},
    {"vllm_xargs": {"vllm_pti": 1}},
    {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,"}]}
        ]
    },
]
GOOD = {
    "plain": {"pti": False},
    "steered": {},
    "choices": {"n": 2, "temperature": 1},
    "beams": {"n": 2, "use_beam_search": True, "max_tokens": 4},
    "detect": {"sadt": "detect"},
    "mitigate": {"sadt": "mitigate"},
}


@dataclass
class Traffic:
    url: str
    chats: Chats

    def body(self, image_seed: float, question: str, **fields: Any) -> dict[str, Any]:
        content = [self.chats.image(Random(image_seed), False), {"type": "text", "text": question}]
        return {"messages": [{"role": "user", "content": content}], "temperature": 0} | fields

    def probe(self, pti: Any) -> list[int]:
        body = self.body(0, QUESTIONS[2], pti=pti, max_tokens=16, return_token_ids=True)
        return httpx.post(self.url, json=body, timeout=600).json()["choices"][0]["token_ids"]

    def send(self, rng: Random, probes: list[list[int]]) -> tuple[str, bool]:
        """One request's kind, and whether it ended as it should."""
        kind = rng.choice([*GOOD, "steered", "steered", "bad", "disconnect", "probe"])
        if kind == "probe":
            index = rng.randrange(len(PROBES))
            return kind, self.probe(PROBES[index]) == probes[index]
        image = rng.random() if rng.random() < 0.2 else rng.randrange(3)
        fields = {"pti": {"scale": rng.uniform(-1, 2)}, "max_tokens": rng.randrange(1, 60)}
        body = self.body(image, rng.choice(QUESTIONS), **fields, stream=rng.random() < 0.5)
        if kind == "bad":
            response = httpx.post(self.url, json=body | rng.choice(BAD), timeout=600)
            return kind, response.status_code == 400
        if kind == "disconnect":
            body, patience = body | rng.choice(list(GOOD.values())), rng.uniform(0.01, 8)
            with (
                suppress(httpx.TimeoutException),
                httpx.stream("POST", self.url, json=body, timeout=patience) as response,
            ):
                list(zip(range(rng.randrange(20)), response.iter_lines(), strict=False))
            return kind, True
        response = httpx.post(self.url, json=body | GOOD[kind], timeout=600)
        failed = re.search(r'"error"|see the server|see its log', response.text)
        return kind, response.is_success and not failed

    def client(self, seed: int, stop: Event, probes: list[list[int]]) -> Counter[Any]:
        rng, ends = Random(seed), Counter[Any]()
        while not stop.is_set():
            ends[self.send(rng, probes)] += 1
        return ends


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@click.command(help=__doc__)
@click.option("--minutes", default=30.0)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--images", type=FOLDER, help="Photographs, in place of fractals.")
@click.option("--log", type=Path, default=Path(gettempdir(), "soak.log"))
def main(minutes: float, model: str, images: Path | None, log: Path) -> None:
    unwind_on_signals()
    command = [sys.executable, "-m", "vllm_pti.cli", "serve", model, *FLAGS.split()]
    command.append(f"--mm-processor-kwargs={json.dumps({'do_image_splitting': False})}")
    with local_server(command, log, CPU_ENV | os.environ | {"VLLM_SERVER_DEV_MODE": "1"}) as server:
        traffic = Traffic(f"{server.url}/v1/chat/completions", Chats(find_photos(images), True))
        probes, stop, memory = list(map(traffic.probe, PROBES)), Event(), []
        family = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            work = [pool.submit(traffic.client, n, stop, probes) for n in range(CLIENTS)]
            try:
                for _ in range(SAMPLES):
                    time.sleep(60 * minutes / SAMPLES)
                    sizes = [round(one.memory_full_info().pss / 1e6) for one in family]
                    click.echo(f"MB in each process: {sizes}", err=True)
                    memory.append(sum(sizes))
            finally:
                stop.set()
        ends = sum((client.result() for client in work), Counter[Any]())
        time.sleep(10)  # For the last disconnects.
        # vLLM empties its prefix cache only when every block is free.
        is_free = httpx.post(f"{server.url}/reset_prefix_cache").json()["success"]
        metrics = httpx.get(f"{server.url}/metrics").text
        long = traffic.body(0, QUESTIONS[0], max_tokens=400, ignore_eos=True, stream=True)
        with httpx.stream("POST", traffic.url, json=long):
            server.process.terminate()
            psutil.wait_procs(family, 30)
            left = list(filter(is_alive, family))

    size = len(memory) // 4
    quarters = [round(median(memory[n * size : (n + 1) * size])) for n in range(4)]
    print("Requests:", dict(sorted(ends.items())), "\nMedian MB in each quarter:", quarters)
    print(*re.findall(r"^vllm(?:_pti_|:num_preemptions)\w*_total.*", metrics, re.M), sep="\n")
    faults = {
        "a request that did not end as it should": any(not is_right for _, is_right in ends),
        "a 5xx": re.search(r'HTTP/1.1" 5', log.read_text()),
        "probes that steering does not tell apart": len(set(map(tuple, probes))) == 1,
        "growing memory": quarters[3] - quarters[1] > ALLOWED_GROWTH_MB,
        "a block that was not returned": not is_free,
        "a process that outlived SIGTERM": left,
    }
    if found := [name for name, happened in faults.items() if happened]:
        sys.exit(f"Failed, with {'; '.join(found)}. See {log}.")
    print("Passed.")


if __name__ == "__main__":
    main()
