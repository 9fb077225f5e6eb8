"""Has the two servers take turns, and keeps each sample as it is taken."""

import asyncio
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import click

from vllm_pti.bench.chats import SPLITTING, Chats
from vllm_pti.bench.load import MODEL, Sample, measure
from vllm_pti.bench.results import PLUGIN, STOCK, Results
from vllm_pti.bench.workloads import BASE, DEFAULT, FULL, Workload
from vllm_pti.local_server import CPU_ENV, LocalServer, local_server
from vllm_pti.memory import KEEP_FREED_MEMORY

COMMANDS = {STOCK: "vllm.entrypoints.cli.main", PLUGIN: "vllm_pti.cli"}
FLAGS = ["--host=127.0.0.1", f"--served-model-name={MODEL}", "--trust-request-mm-kwargs"]
FLAGS += ["--block-size=32", "--skip-mm-profiling"]
# Page faults otherwise differ between two processes by more than steering costs.
ENV = CPU_ENV | KEEP_FREED_MEMORY | {"VLLM_NO_USAGE_STATS": "1"}
WARM_UP = replace(BASE, clients=3, tokens=8)
ROOM = 0.75  # A full cache holds this share of what its workload would use.
SETTLE_SECONDS = 1.2  # An engine keeps polling for a second after its last step.


class Turn(NamedTuple):
    number: int  # Of the round.
    workload: str
    server: str


def in_order(number: int) -> tuple[str, ...]:
    return (STOCK, PLUGIN)[:: -1 if number % 2 else 1]


def apart(turns: list[Turn]) -> Iterable[list[Turn]]:
    """A sitting for each round and server."""
    sittings = defaultdict(list)
    for turn in turns:
        sittings[turn.number, turn.server].append(turn)
    return sittings.values()


@dataclass
class Rounds:
    results: Results
    folder: Path
    chats: Chats

    def run(self, suite: Mapping[str, Workload], rounds: int, together: bool) -> None:
        """Servers that are up together take turns at each workload, so both meet the same noise."""
        for engine in dict.fromkeys(workload.engine for workload in suite.values()):
            mine = {name: one for name, one in suite.items() if one.engine == engine}
            turns = [
                Turn(number, name, server)
                for number in range(rounds)
                for name in mine
                for server in in_order(number)
                if len(self.results.of(name, server)) <= number
            ]
            for sitting in [turns] if together else apart(turns):
                self.sit(engine, mine, sitting)

    def flags(self, engine: str) -> list[str]:
        flags = [f"--mm-processor-kwargs={json.dumps({SPLITTING: False})}"] * self.chats.splits
        flags += ["--enforce-eager"] * (engine != DEFAULT)
        if engine == FULL:
            tokens = self.results.of("eager", STOCK)[0].prompt_tokens + BASE.tokens
            blocks = round(ROOM * BASE.clients * tokens / 32)
            flags += [f"--num-gpu-blocks-override={blocks}", f"--max-model-len={2 * tokens}"]
        return flags

    def serve(self, server: str, engine: str) -> AbstractContextManager[LocalServer]:
        click.echo(f"Starting {server}, {engine}.", err=True)
        setup = self.results.setup
        command = [sys.executable, "-m", COMMANDS[server], "serve", setup.model, *FLAGS]
        command += [*self.flags(engine), *setup.flags]
        command += [] if server == STOCK else [f"--vectors={file}" for file in setup.vectors]
        env = ENV | os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": ""}
        return local_server(command, self.folder / f"{server}.log", env)

    def sample(self, url: str, server: str, seed: str, workload: Workload) -> Sample:
        chats = self.chats.of(workload, seed, server == STOCK)
        time.sleep(SETTLE_SECONDS)
        return asyncio.run(measure(url, server == STOCK, workload, chats))

    def sit(self, engine: str, suite: Mapping[str, Workload], turns: list[Turn]) -> None:
        with ExitStack() as running:
            urls = {}
            for server in dict.fromkeys(turn.server for turn in turns):
                urls[server] = running.enter_context(self.serve(server, engine)).url
                self.sample(urls[server], server, "warm-up", WARM_UP)
            for number, name, server in turns:
                sample = self.sample(urls[server], server, f"{name} {number}", suite[name])
                self.results.of(name, server).append(sample)
                self.results.save(self.folder)
                speed = f"{sample.tokens_per_second:.1f} tokens/s"
                click.echo(f"Round {number + 1}, {name}, {server}: {speed}", err=True)
