"""Asks the model itself whether an object is there."""

from collections import defaultdict
from math import exp
from typing import Any

from vllm import RequestOutput


def question(name: str) -> str:
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image? Answer yes or no."


def chance_of_no(output: RequestOutput) -> float | None:
    """As against yes. None if the model was about to say neither."""
    top: Any = (output.outputs[0].logprobs or [{}])[0]
    chances: dict[str, float] = defaultdict(float)
    for token in top.values():
        chances[(token.decoded_token or "").strip().lower()] += exp(token.logprob)
    either = chances["yes"] + chances["no"]
    return chances["no"] / either if either > 0.05 else None
