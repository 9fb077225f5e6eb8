"""Lets vLLM on a CPU use model runner V2, as GPUs do, with its Triton kernels interpreted."""

from types import SimpleNamespace

from triton.backends import backends

backends["cpu"] = SimpleNamespace(
    compiler=backends["nvidia"].compiler, driver=SimpleNamespace(is_active=lambda: False)
)
