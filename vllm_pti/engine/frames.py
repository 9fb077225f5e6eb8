"""Keeps a hook's stack frame from slowing the model below it."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def with_stack_room(function: Function) -> Function:
    """Gives `function`'s callees 64 KB of Python stack with no chunk boundary in it.

    CPython keeps frames in 16 KB chunks, and maps and unmaps one each time a call crosses into it.
    One more frame under the forward pass can move that boundary into every layer, which costs a
    small model on a CPU 4% of its throughput. A frame this large gets a chunk of twice its size.
    """
    function.__code__ = function.__code__.replace(co_stacksize=8192)
    return function
