"""Recommends the largest multiple of the paper's strengths that does no significant harm.

    python benchmarks/choose_strengths.py FILE --coco DIR --answers answers.json

It describes each image of DIR on vLLM, plain and steered, and climbs a ladder of strengths until
a rung shows harm, by a paired bootstrap interval, above one that shows none. FILE then recommends
that lower rung, and records every measurement.
"""

import json
from functools import cache
from pathlib import Path

import click
from vllm import LLM, SamplingParams

from vllm_pti.cli.options import load_labelled
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.benchmark import Answer
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.scores import score
from vllm_pti.offline import engine_args, steered
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors

# The paper's (0.1, 0.6) for LLaVA-1.5, scaled down.
LADDER = [(0.01, 0.06), (0.02, 0.12), (0.03, 0.18), (0.04, 0.24), (0.06, 0.36), (0.1, 0.6)]
METRICS = ("CHAIRs", "CHAIRi", "recall", "repeated 4-grams")


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--coco", type=Path, required=True)
@click.option("--answers", "saved", type=Path, required=True, help="Progress, for resuming.")
@click.option("--max-tokens", default=160)
def main(file: Path, coco: Path, saved: Path, max_tokens: int) -> None:
    vectors, (dataset, words) = Vectors.load(file), load_labelled(coco, None)
    metadata, chair = vectors.metadata, Chair(dataset.samples, words, [PROMPT])
    text = {"type": "text", "text": PROMPT}
    chats = [
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": sample.image()}, text]}]
        for sample in dataset.samples
    ]
    texts = json.loads(saved.read_text()) if saved.exists() else {}

    @cache
    def llm() -> LLM:
        return LLM(
            metadata.model,
            mm_processor_kwargs=metadata.preprocessing,
            enforce_eager=True,
            block_size=32,
            max_num_seqs=256,
            # This also sizes the encoder cache, which then holds every one-tile image.
            max_num_batched_tokens=16384,
            **engine_args(file),
        )

    def answers(key: float, value: float) -> list[Answer]:
        if (name := f"{key},{value}") not in texts:
            greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
            params = steered(llm(), greedy, {"lambda_k": key, "lambda_v": value})
            texts[name] = [output.outputs[0].text for output in llm().chat(chats, params)]
            saved.write_text(json.dumps(texts))
        return list(map(Answer, texts[name]))

    rows, metadata.recommended = [], None
    for key, value in [(0, 0), *LADDER]:
        scores = score(chair, {"plain": answers(0, 0), "steered": answers(key, value)})["steered"]
        row = {"lambda_k": key, "lambda_v": value}
        for metric in METRICS:
            change = [round(scores[metric].change.low, 1), round(scores[metric].change.high, 1)]
            row |= {metric: round(scores[metric].value, 1), f"{metric} change": change}
        rows.append(row | {"harm": [name for name in METRICS if scores[name].verdict == "worse"]})
        print(json.dumps(rows[-1]), flush=True)
        if value and not rows[-1]["harm"]:
            metadata.recommended = Strengths.both(key, value)
        elif metadata.recommended:
            break
    metadata.measured = {"images": len(chats), "max_tokens": max_tokens, "strengths": rows}
    vectors.save(file)
    print(f"Recommended: {metadata.recommended}")


if __name__ == "__main__":
    main()
