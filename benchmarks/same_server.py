"""Steered requests against plain ones on one server, in many short turns.

    python benchmarks/same_server.py [--images DIR]

Two starts of one server differ by more than steering costs, and this leaves that out.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import numpy as np

from vllm_pti.bench.chats import Chats, find_photos
from vllm_pti.bench.results import PLUGIN, Comparison, Results, Setup
from vllm_pti.bench.rounds import WARM_UP, Rounds
from vllm_pti.bench.workloads import ALONE, DEFAULT, SEEN
from vllm_pti.cli.options import FOLDER
from vllm_pti.precision import chosen_dtype

WORKLOADS = {
    "1 client, new image": (replace(ALONE, tokens=8), ["ttft_median"]),
    "1 client, one image": (
        replace(ALONE, tokens=8, cached=True, chats=3),
        ["ttft_median", "itl_median"],
    ),
    "16 clients, one image": (SEEN, ["tokens_per_second", "itl_median"]),
}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--images", type=FOLDER)
@click.option("--rounds", type=click.IntRange(2), default=20)
def main(model: str, images: Path | None, rounds: int) -> None:
    flags = [f"--dtype={chosen_dtype()}"]
    setup = Setup(model=model, flags=flags, vectors=[], images=None, vllm="", device="")
    with TemporaryDirectory() as folder:
        bench = Rounds(Results(setup=setup), Path(folder), Chats(find_photos(images), splits=True))
        with bench.serve(PLUGIN, DEFAULT) as server:
            bench.sample(server.url, PLUGIN, "warm-up", WARM_UP)
            for name, (workload, figures) in WORKLOADS.items():
                samples = {0: [], 1: []}
                for number in range(rounds):
                    for share in (number % 2, 1 - number % 2):
                        seed, one = f"{name} {number} {share}", replace(workload, steered=share)
                        samples[share].append(bench.sample(server.url, PLUGIN, seed, one))
                for figure in figures:
                    plain, steered = ([getattr(x, figure) for x in samples[n]] for n in (0, 1))
                    ratio = Comparison.of(plain, steered).ratio
                    print(
                        f"| {name} | {figure} | {np.median(plain):.0f} | {np.median(steered):.0f} "
                        f"| {ratio.value:.3f} [{ratio.low:.3f}, {ratio.high:.3f}] |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
