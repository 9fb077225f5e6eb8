"""This server against the PTI authors' way: transformers, one request at a time.

    python benchmarks/authors_way.py [--tokens 512]

Each request has a new image, and strengths of its own. Only the server pays for HTTP.
"""

import base64
import io
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vllm_pti.bench.chats import Chat, Chats
from vllm_pti.bench.results import PLUGIN, Results, Setup
from vllm_pti.bench.rounds import WARM_UP, Rounds
from vllm_pti.bench.workloads import ALONE, DEFAULT
from vllm_pti.catalog import shipped
from vllm_pti.formula import steer
from vllm_pti.memory import keep_freed_memory, release_memory
from vllm_pti.precision import chosen_dtype
from vllm_pti.vectors import Vectors

CHATS = Chats([], splits=True)


def authors_speed(name: str, tokens: int, requests: int = 3) -> float:
    keep_freed_memory()
    vectors = Vectors.load(shipped(name)["default"])
    processor = AutoProcessor.from_pretrained(vectors.metadata.model)
    model = AutoModelForImageTextToText.from_pretrained(
        vectors.metadata.model, dtype=chosen_dtype(), use_kernels=False
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # [layers, 2 (image, text), 2 (key, value), kv_heads, 1, head_dim]
    directions = torch.from_numpy(vectors.directions).to(model.device)
    directions = directions.transpose(0, 1).unflatten(1, (2, 2))[..., None, :]

    @torch.inference_mode()
    def generate(request: Chat, tokens: int) -> int:
        picture, text = request.messages[0]["content"]
        image = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].split(",")[1])))
        chat = [{"role": "user", "content": [{"type": "image"}, text]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=[prompt], images=[[image]], return_tensors="pt", **vectors.metadata.preprocessing
        ).to(model.device, model.dtype)
        ids = inputs.pop("input_ids")
        del inputs["attention_mask"]
        cache = model(input_ids=ids[:, :-1], **inputs, logits_to_keep=1).past_key_values

        is_image = ids[0, :-1] == model.config.image_token_id
        strengths = torch.tensor(list(request.fields["pti"].values()), device=model.device)
        for layer, (for_image, for_text) in zip(cache.layers, directions, strict=True):
            for kv, (rows,) in enumerate((layer.keys, layer.values)):
                rows[:, -1:] = steer(rows[:, -1:], for_text[kv], strengths[kv])
                rows[:, is_image] = steer(rows[:, is_image], for_image[kv], strengths[kv])
        length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        output = model.generate(input_ids=ids, past_key_values=cache, do_sample=False, **length)
        return output.shape[1] - ids.shape[1]

    first, *chats = CHATS.of(replace(ALONE, chats=requests), "", is_stock=False)
    generate(first, 8)
    started = time.perf_counter()
    total = sum(generate(chat, tokens) for chat in chats)
    return total / (time.perf_counter() - started)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--tokens", default=512)
@click.option("--clients", multiple=True, default=[1, 16, 64])
def main(model: str, tokens: int, clients: tuple[int, ...]) -> None:
    print(f"The authors' way: {(theirs := authors_speed(model, tokens)):.1f} tokens/s", flush=True)
    release_memory()
    flags = [f"--dtype={chosen_dtype()}"]
    setup = Setup(model=model, flags=flags, vectors=[], images=None, vllm="", device="")
    with TemporaryDirectory() as folder:
        rounds = Rounds(Results(setup=setup), Path(folder), CHATS)
        with rounds.serve(PLUGIN, DEFAULT) as server:
            rounds.sample(server.url, PLUGIN, "warm-up", WARM_UP)
            for count in clients:
                workload = replace(ALONE, clients=count, tokens=tokens)
                ours = rounds.sample(server.url, PLUGIN, str(count), workload).tokens_per_second
                print(f"{count} clients: {ours:.1f} tokens/s, {ours / theirs:.1f} times that")


if __name__ == "__main__":
    main()
