"""Asks the model itself whether an object is there."""

import re
from collections import defaultdict
from math import exp, log
from typing import Any

from vllm import RequestOutput

AFTER_NAME = " in the image? Answer yes or no."
UNSEEN = 1e-4  # About the chance of a word that is not among the likeliest tokens.


def question(name: str) -> str:
    name = re.sub(r"[^\w'-]+", " ", name).strip()  # A listed name could spell a special token.
    return f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name}{AFTER_NAME}"


def log_odds_of_no(output: RequestOutput) -> float | None:
    """As against yes. None if the model was about to say neither."""
    top: Any = (output.outputs[0].logprobs or [{}])[0]
    chances: dict[str, float] = defaultdict(float)
    for token in top.values():
        chances[(token.decoded_token or "").strip().lower()] += exp(token.logprob)
    yes, no = chances["yes"], chances["no"]
    return log((no + UNSEEN) / (yes + UNSEEN)) if yes + no > 0.05 else None
