"""Starts the server that answers a stage's questions: the engine that will serve the directions."""

import json
import math
import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from vllm_pti.evaluation.endpoint import Endpoint
from vllm_pti.evaluation.runner import Runner
from vllm_pti.local_server import CPU_ENV, local_server
from vllm_pti.memory import KEEP_FREED_MEMORY, release_memory
from vllm_pti.vectors import Vectors

CONCURRENCY = 96
MEAN_TOKENS = 400  # Of a running request. With a longer mean, fewer run at once.
SERVER_FLAGS = [
    "--enforce-eager",
    "--skip-mm-profiling",
    "--block-size=32",
    "--max-model-len=auto",
    f"--max-num-seqs={CONCURRENCY}",
    "--max-num-batched-tokens=2048",  # This bounds the images that are encoded at once.
    "--mm-processor-cache-gb=0.1",
]


@contextmanager
def answering(
    folder: Path, files: Mapping[str, Path], dtype: str, flags: Sequence[str]
) -> Iterator[Runner]:
    """Serves `files`, by name, as the first was made. A finished `folder` needs no server."""
    if (done := folder / "done").exists():
        yield Runner(folder, None, CONCURRENCY)
        return
    release_memory()  # What transformers had.
    click.echo(f"Starting a server for the {folder.name}.", err=True)
    first = Vectors.load(next(iter(files.values())))
    command = [sys.executable, "-m", "vllm_pti.cli", "serve", first.metadata.model, *SERVER_FLAGS]
    command += [f"--vectors={name}={path}" for name, path in files.items()]
    command += [f"--mm-processor-kwargs={json.dumps(first.metadata.preprocessing)}"]
    command += [f"--dtype={dtype}", *flags]
    token_bytes = 2 * math.prod(first.shape) * (4 if dtype == "float32" else 2)
    cache_gib = min(8, math.ceil(CONCURRENCY * MEAN_TOKENS * token_bytes / 2**30))
    env = CPU_ENV | KEEP_FREED_MEMORY | {"VLLM_CPU_KVCACHE_SPACE": str(cache_gib)}
    env |= {**os.environ, "VLLM_API_KEY": secrets.token_hex()}
    with local_server(command, folder.with_suffix(".log"), env) as server:
        yield Runner(folder, Endpoint(server.url, env["VLLM_API_KEY"]), CONCURRENCY)
    done.touch()
