"""A workload's requests. One seed gives both servers the same ones."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from PIL import Image

from vllm_pti.bench.workloads import Workload
from vllm_pti.contrasts import PROMPT
from vllm_pti.errors import PTIError
from vllm_pti.images import read_image

SIDE, LARGE_SIDE = 448, 1344
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
SPLITTING = "do_image_splitting"


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    fields: dict[str, Any]


def find_photos(folder: Path | None) -> list[Path]:
    files = folder.rglob("[!.]*") if folder else ()
    photos = sorted(file for file in files if file.suffix.lower() in SUFFIXES)
    if folder and not photos:
        raise PTIError(f"{folder} holds no {', '.join(SUFFIXES)} file.")
    return photos


@dataclass
class Chats:
    photos: Sequence[Path]
    splits: bool  # Whether the model tiles an image by a setting, and not by its size.

    def of(self, workload: Workload, seed: str, is_stock: bool) -> list[Chat]:
        """The first one is not timed. It shows the server the image, if that is to be cached."""
        rng, chats = Random(seed), list[Chat]()
        image = self.image(rng, workload.large)
        for number in range(1 + workload.clients * workload.chats):
            if number and not workload.cached:
                image = self.image(rng, workload.large)
            fields = {"temperature": 0, **workload.fields}
            if workload.large and self.splits:
                fields["mm_processor_kwargs"] = {SPLITTING: True}
            pti = {"lambda_k": rng.uniform(0.2, 1), "lambda_v": rng.uniform(0.2, 1)}
            if is_stock:
                fields |= {"cache_salt": f"{seed} {number}"} if workload.salted else {}
            else:
                is_steered = number * workload.steered % 1 < workload.steered
                fields |= {"pti": is_steered and pti, "sadt": workload.sadt}
            content = [image, {"type": "text", "text": f"{number}. {PROMPT}"}]
            chats.append(Chat([{"role": "user", "content": content}], fields))
        return chats

    def image(self, rng: Random, large: bool) -> dict[str, Any]:
        """A random square of a photograph or a fractal, so that no cache knows it."""
        if self.photos:
            whole = read_image(rng.choice(self.photos))
        else:
            whole = Image.effect_mandelbrot((SIDE, SIDE), (-2, -1.3, 0.6, 1.3), 30).convert("RGB")
        side = min(whole.size) * rng.uniform(0.8, 1)
        left, top = (rng.uniform(0, length - side) for length in whole.size)
        size, jpeg = LARGE_SIDE if large and not self.splits else SIDE, io.BytesIO()
        whole.resize((size, size), box=(left, top, left + side, top + side)).save(jpeg, "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
