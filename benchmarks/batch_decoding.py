"""Greedy descriptions in transformers, with any rows steered, for the paper's analyses.

The engine edits only the rows that PTI does, and gives no attention weights. Every image must make
as many tokens as the others, as SmolVLM's do at one tile.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import torch
from torch import Tensor

from vllm_pti.attention import GROUPED
from vllm_pti.cli.options import FILE, coco_option, load_labelled, stack
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.benchmark import Answer
from vllm_pti.formula import steer
from vllm_pti.local_model import LocalModel, cache_of
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors

BATCH = 50

study_options = stack(
    click.argument("file", type=FILE),
    coco_option(required=True),
    click.option("--strengths", type=(float, float), help="λk and λv, if not the file's own."),
    click.option("--limit", default=100, help="Images."),
    click.option("--max-tokens", default=160),
)


class Description(NamedTuple):
    answer: Answer
    attention: Tensor | None  # On the image: [steps, layers, heads, image tokens]


class Study:
    def __init__(
        self,
        file: Path,
        coco: Path,
        strengths: tuple[float, float] | None,
        limit: int,
        max_tokens: int,
    ) -> None:
        vectors, (dataset, self.words) = Vectors.load(file), load_labelled(coco, None)
        chosen = Strengths.both(*strengths) if strengths else vectors.metadata.recommended
        if not chosen:
            raise click.UsageError(f"{file} recommends no strengths. Give --strengths.")
        scaled = torch.from_numpy(vectors.scaled(chosen))
        self.local = LocalModel(vectors.metadata.model, vectors.metadata.preprocessing, "auto")
        self.local.model.set_attn_implementation({"text_config": GROUPED})
        # [2 (key, value), layers, kv_heads, 1, head_dim] each
        self.image, self.text = scaled.to(self.local.model.device)[..., None, :].split(2)
        self.samples, self.max_tokens = dataset.samples[:limit], max_tokens

        rows = []
        for sample in self.samples:
            inputs = self.local.encode(sample.image(), PROMPT)
            rows.append(self.local.prefill(inputs)[..., :-1, :])
        self.rows, self.last_token = torch.stack(rows), inputs["input_ids"][:, -1:]
        self.is_image = self.local.image_rows(inputs)[:-1]

    def describe(
        self, edit: Callable[[Tensor], Tensor], attention: bool = False
    ) -> Iterator[Description]:
        """`edit` takes and gives [batch, 2 (key, value), layers, kv_heads, tokens, head_dim]."""
        tokenizer = self.local.processor.tokenizer
        for rows in self.rows.split(BATCH):
            cache, weights = cache_of(edit(rows)), []
            tokens = [self.last_token.expand(len(rows), 1)]
            for _ in range(self.max_tokens):
                output = self.local.model(
                    input_ids=tokens[-1], past_key_values=cache, output_attentions=attention
                )
                tokens.append(output.logits.argmax(-1))
                if attention:
                    on_prompt = torch.stack(output.attentions, 1)[..., 0, : len(self.is_image)]
                    weights.append(on_prompt[..., self.is_image].cpu())
            for index, answer in enumerate(torch.cat(tokens[1:], 1).tolist()):
                length = [*answer, tokenizer.eos_token_id].index(tokenizer.eos_token_id)
                text = tokenizer.decode(answer[:length], skip_special_tokens=True)
                steps = [step[index] for step in weights[: length + 1]]
                seen = torch.stack(steps).float() if attention else None
                yield Description(Answer(text, length == self.max_tokens), seen)


def steer_rows(rows: Tensor, directions: Tensor, where: Tensor) -> Tensor:
    """`where` is bool [tokens]."""
    return steer(rows, directions, where[:, None].float())
