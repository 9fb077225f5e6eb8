"""A user's logits processor, for each model runner. It allows only tokens with odd ids."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


def odd(logits):
    logits[:, ::2] = -torch.inf
    return logits


class ForV2(LogitsProcessor):
    def apply(self, logits, ctx):
        return odd(logits)


def __getattr__(name):
    """vLLM 0.36 does not have the older interface."""
    if name != "ForV1":
        raise AttributeError(name)
    from vllm.v1.sample.logits_processor import LogitsProcessor

    class ForV1(LogitsProcessor):
        def __init__(self, *args):
            pass

        def is_argmax_invariant(self):
            return False

        def update_state(self, batch_update):
            pass

        def apply(self, logits):
            return odd(logits)

    return ForV1
