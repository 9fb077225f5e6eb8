"""The time that a check or a repair adds to a detailed description, for one client.

    python benchmarks/check_time.py --coco DIR [--url URL]

Every request has a cache salt of its own, and an image that differs in one byte, so that none is
served from another's cache.
"""

import base64
import io
import secrets
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from vllm_pti.cli.options import coco_option
from vllm_pti.coco import load_coco
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.endpoint import Endpoint

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "detect": {"sadt": "detect"},
    "mitigate": {"sadt": "mitigate"},
    "pti, mitigate": {"pti": True, "sadt": "mitigate"},
}


def seconds(endpoint: Endpoint, image: Image.Image, fields: dict[str, Any]) -> float:
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=95, comment=secrets.token_hex())
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 512, "temperature": 0}
    start = time.perf_counter()
    endpoint.chat(body | fields | {"cache_salt": secrets.token_hex()})
    return time.perf_counter() - start


@click.command(help=__doc__)
@coco_option(required=True)
@click.option("--url", default="http://127.0.0.1:8000/v1")
@click.option("--limit", default=10, help="Images.")
def main(coco: Path, url: str, limit: int) -> None:
    endpoint = Endpoint(url)
    *images, spare = (sample.image() for sample in load_coco(coco).samples[: limit + 1])
    seconds(endpoint, spare, {"sadt": "mitigate", "max_tokens": 32})  # It loads the word finder.
    times = np.array([[seconds(endpoint, i, each) for each in SETTINGS.values()] for i in images])
    for name, column in zip(SETTINGS, times.T, strict=True):
        ratios = column / times[:, 0]
        print(
            f"{name}: {column.mean():.2f} s, {column.sum() / times[:, 0].sum():.3f} times plain "
            f"(from {ratios.min():.2f} to {ratios.max():.2f})"
        )


if __name__ == "__main__":
    main()
