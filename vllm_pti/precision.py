"""The dtype in which this package's own commands run a model."""

import torch


def chosen_dtype(asked: str = "auto") -> str:
    """`auto` is the checkpoint's, but not on a CPU that would have to emulate it."""
    is_native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return asked if asked != "auto" or is_native or torch.cuda.is_available() else "float32"
