"""The way that the PTI authors serve: transformers, one request at a time, with the cache edited.

It answers the requests of benchmarks/throughput.py, and no others.
"""

import base64
import io
from pathlib import Path
from threading import Lock

import click
import torch
import uvicorn
from fastapi import FastAPI
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vllm_pti.formula import steer
from vllm_pti.vectors import Vectors


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--port", type=int, required=True)
def main(file: Path, port: int) -> None:
    vectors, app, lock = Vectors.load(file), FastAPI(), Lock()
    processor = AutoProcessor.from_pretrained(vectors.metadata.model)
    model = AutoModelForImageTextToText.from_pretrained(vectors.metadata.model, dtype="auto")
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # [layers, 2 (image, text), 2 (key, value), kv_heads, 1, head_dim]
    directions = torch.from_numpy(vectors.directions).to(model.device)
    directions = directions.transpose(0, 1).unflatten(1, (2, 2))[..., None, :]

    @torch.inference_mode()
    def generate(body: dict) -> int:
        picture, text = body["messages"][0]["content"]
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
        strengths = torch.tensor([body["pti"]["lambda_k"], body["pti"]["lambda_v"]]).to(
            model.device
        )
        for layer, (for_image, for_text) in zip(cache.layers, directions, strict=True):
            for kv, (rows,) in enumerate((layer.keys, layer.values)):
                rows[:, -1:] = steer(rows[:, -1:], for_text[kv], strengths[kv])
                rows[:, is_image] = steer(rows[:, is_image], for_image[kv], strengths[kv])
        length = {"min_new_tokens": body["max_tokens"], "max_new_tokens": body["max_tokens"]}
        output = model.generate(input_ids=ids, past_key_values=cache, do_sample=False, **length)
        return output.shape[1] - ids.shape[1]

    @app.get("/health")
    def health() -> None:
        pass

    @app.post("/v1/chat/completions")
    def chat(body: dict) -> dict:
        with lock:
            return {"usage": {"completion_tokens": generate(body)}, "pti": {"applied": True}}

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main()
