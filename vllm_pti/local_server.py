"""Runs a server on loopback for the length of a `with` block."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from vllm_pti.errors import PTIError

# On a CPU, vLLM otherwise takes most of the memory for its cache, and leaves a core idle.
CPU_ENV = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}


class LocalServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]  # It leads a process group of its own.


@contextmanager
def local_server(
    command: Sequence[object], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[LocalServer]:
    """Adds a free `--port` to `command`, and waits until /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line, url = [*map(str, command), "--port", str(port)], f"http://127.0.0.1:{port}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            line, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while not is_healthy(url):
            if process.poll() is not None:
                end = "\n".join(log.read_text(errors="replace").splitlines()[-20:])
                raise PTIError(f"The server did not start. Its log, {log}, ends:\n{end}")
            time.sleep(0.2)
        yield LocalServer(url, process)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=1, trust_env=False).is_success
    return False
