"""Starts the two servers in turn, and keeps each sample as it is taken."""

import asyncio
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import click

from vllm_pti.bench.chats import SPLITTING, Chats
from vllm_pti.bench.load import MODEL, Sample, measure
from vllm_pti.bench.results import PLUGIN, STOCK, Results
from vllm_pti.bench.workloads import BASE, DEFAULT, FULL, Workload
from vllm_pti.local_server import CPU_ENV, local_server
from vllm_pti.memory import KEEP_FREED_MEMORY

COMMANDS = {STOCK: "vllm.entrypoints.cli.main", PLUGIN: "vllm_pti.cli"}
FLAGS = ["--host=127.0.0.1", f"--served-model-name={MODEL}", "--trust-request-mm-kwargs"]
FLAGS += ["--block-size=32", "--skip-mm-profiling"]
# Page faults otherwise differ between two processes by more than steering costs.
ENV = CPU_ENV | KEEP_FREED_MEMORY | {"VLLM_NO_USAGE_STATS": "1"}
WARM_UP = replace(BASE, clients=3, tokens=8)
ROOM = 0.75  # A full cache holds this share of what its workload would use.


@dataclass
class Rounds:
    results: Results
    folder: Path
    chats: Chats

    def run(self, suite: Mapping[str, Workload], rounds: int) -> None:
        """Each round starts both servers anew, since two starts of one server differ too."""
        for number in range(rounds):
            for engine in dict.fromkeys(workload.engine for workload in suite.values()):
                mine = {name: one for name, one in suite.items() if one.engine == engine}
                for server in (STOCK, PLUGIN)[:: -1 if number % 2 else 1]:
                    if any(len(self.results.of(name, server)) <= number for name in mine):
                        click.echo(f"Round {number + 1}: {server}, {engine}", err=True)
                        self.serve(server, engine, mine, number)

    def flags(self, engine: str) -> list[str]:
        flags = [f"--mm-processor-kwargs={json.dumps({SPLITTING: False})}"] * self.chats.splits
        flags += ["--enforce-eager"] * (engine != DEFAULT)
        if engine == FULL:
            tokens = self.results.of("eager", STOCK)[0].prompt_tokens + BASE.tokens
            blocks = round(ROOM * BASE.clients * tokens / 32)
            flags += [f"--num-gpu-blocks-override={blocks}", f"--max-model-len={2 * tokens}"]
        return flags

    def serve(self, server: str, engine: str, suite: Mapping[str, Workload], number: int) -> None:
        setup, is_stock = self.results.setup, server == STOCK
        command = [sys.executable, "-m", COMMANDS[server], "serve", setup.model, *FLAGS]
        command += [*self.flags(engine), *setup.flags]
        command += [] if is_stock else [f"--vectors={file}" for file in setup.vectors]
        env = ENV | os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": ""}
        with local_server(command, self.folder / f"{server}.log", env) as running:

            def sample(name: str, workload: Workload) -> Sample:
                chats = self.chats.of(workload, f"{name} {number}", is_stock)
                return asyncio.run(measure(running.url, is_stock, workload, chats))

            sample("warm-up", WARM_UP)
            for name, workload in suite.items():
                if len(samples := self.results.of(name, server)) <= number:
                    samples.append(sample(name, workload))
                    self.results.save(self.folder)
                    click.echo(f"  {name}: {samples[-1].tokens_per_second:.1f} tokens/s", err=True)
