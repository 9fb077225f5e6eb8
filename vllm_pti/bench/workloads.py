"""What is measured. Each workload differs from a simpler one in one factor."""

from dataclasses import dataclass, field, replace
from typing import Any

DEFAULT, EAGER, FULL = "default", "eager", "eager, with a small cache"


@dataclass(frozen=True)
class Workload:
    engine: str = DEFAULT
    clients: int = 16
    chats: int = 1  # For each client, one after another.
    turns: int = 1
    tokens: int = 128
    cached: bool = False  # Every chat is about one image, which the server has seen.
    large: bool = False  # 17 tiles, on SmolVLM.
    steered: float = 1  # The share of the chats. Each has strengths of its own.
    salted: bool = False  # Stock vLLM keeps the chats apart, as it would have to for steering.
    sadt: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # For both servers.


BASE = Workload()
# Encoding new images takes most of a CPU's time, and would hide what the other factors do.
SEEN = replace(BASE, cached=True)
ALONE = replace(BASE, clients=1)
FIRST_TOKEN = replace(ALONE, tokens=1, chats=6)
SUITE = {
    "new images": BASE,
    "one image": SEEN,
    "two turns": replace(SEEN, turns=2),
    "1 token": replace(SEEN, tokens=1),
    "512 tokens": replace(SEEN, tokens=512),
    "64 clients": replace(SEEN, clients=64),
    "half steered": replace(SEEN, steered=0.5),
    "1 client": ALONE,
    "1 client, large image": replace(ALONE, large=True),
    "1 client, 5 beams": replace(ALONE, tokens=64, fields={"use_beam_search": True, "n": 5}),
    "1 client, detect": replace(ALONE, steered=0, sadt="detect"),
    "1 client, mitigate": replace(ALONE, steered=0, sadt="mitigate"),
    "none steered": replace(SEEN, steered=0),  # After the checks, whose taps have then been used.
    "first token": FIRST_TOKEN,
    "first token, one image": replace(FIRST_TOKEN, cached=True, chats=20),
    "1 token, one large image, against cache_salt": replace(
        BASE, tokens=1, cached=True, large=True, salted=True
    ),
    "eager": replace(SEEN, engine=EAGER),
    "eager, full cache": replace(BASE, engine=FULL),
}
