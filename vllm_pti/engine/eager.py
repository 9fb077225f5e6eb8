"""Runs one step outside compiled code and CUDA graphs, so that module hooks fire."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def eager(runner: Any, decoder: Any) -> Iterator[None]:
    switches = [
        (decoder, "do_not_compile", True),
        (getattr(runner, "cudagraph_dispatcher", None), "keys_initialized", False),  # Runner V1.
        (getattr(runner, "cudagraph_manager", None), "_graphs_captured", False),  # Runner V2.
    ]
    switches = [switch for switch in switches if hasattr(*switch[:2])]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    for switch in switches:
        setattr(*switch)
    try:
        yield
    finally:
        for switch in before:
            setattr(*switch)
