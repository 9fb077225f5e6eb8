"""Recommends the largest multiple of the paper's strengths that does no significant harm.

    python benchmarks/choose_strengths.py FILE --coco DIR --answers answers.json

It describes each image of DIR on vLLM, plain and steered, and climbs a ladder of strengths until
a paired bootstrap interval shows harm. FILE then records the rung below, and every measurement.
"""

import json
from pathlib import Path

import click
import numpy as np
from vllm import LLM, SamplingParams

from vllm_pti.coco import Sample, load_coco
from vllm_pti.contrasts import PROMPT
from vllm_pti.offline import engine_args, steered
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors
from vllm_pti.words import ObjectWords

# The paper's (0.1, 0.6) for LLaVA-1.5, scaled down.
LADDER = [(0.01, 0.06), (0.02, 0.12), (0.03, 0.18), (0.04, 0.24), (0.06, 0.36), (0.1, 0.6)]
WORSE = {"chair_s": 1, "chair_i": 1, "recall": -1, "repeats": 1}


def fractions(answer: str, sample: Sample, words: ObjectWords) -> list[tuple[int, int]]:
    """The numerator and denominator that one answer adds to each metric in WORSE."""
    truth = sample.categories | {m.category for m in words.find("\n".join(sample.captions))}
    named = [mention.category for mention in words.find(answer)]
    false = sum(category not in truth for category in named)
    tokens = answer.lower().split()
    grams = [tuple(tokens[start : start + 4]) for start in range(len(tokens) - 3)]
    return [
        (false > 0, 1),
        (false, len(named)),
        (len(truth.intersection(named)), len(truth)),
        (len(grams) - len(set(grams)), len(grams)),
    ]


def percent(counts: np.ndarray) -> np.ndarray:
    """[..., images, metrics, 2] to [..., metrics]."""
    totals = counts.sum(-3)
    return 100 * totals[..., 0] / np.maximum(totals[..., 1], 1)


def compare(counts: np.ndarray, plain: np.ndarray) -> dict:
    draws = np.random.default_rng(0).integers(len(plain), size=(2000, len(plain)))
    intervals = np.percentile(percent(counts[draws]) - percent(plain[draws]), [2.5, 97.5], axis=0)
    row: dict = {"harm": []}
    for (name, sign), value, interval in zip(
        WORSE.items(), percent(counts), intervals.T, strict=True
    ):
        row |= {name: round(value, 1), f"{name}_change": interval.round(1).tolist()}
        if (sign * interval > 0).all():
            row["harm"].append(name)
    return row


@click.command(help=__doc__)
@click.argument("file", type=Path)
@click.option("--coco", type=Path, required=True)
@click.option("--answers", "saved", type=Path, required=True, help="Progress, for resuming.")
@click.option("--max-tokens", default=160)
def main(file: Path, coco: Path, saved: Path, max_tokens: int) -> None:
    vectors, dataset = Vectors.load(file), load_coco(coco)
    metadata, words = vectors.metadata, ObjectWords(dataset.categories)
    llm = LLM(
        metadata.model,
        mm_processor_kwargs=metadata.preprocessing,
        enforce_eager=True,
        block_size=32,
        max_num_seqs=256,
        # This also sizes the encoder cache, which then holds every one-tile image.
        max_num_batched_tokens=16384,
        **engine_args(file),
    )
    text = {"type": "text", "text": PROMPT}
    chats = [
        [{"role": "user", "content": [{"type": "image_pil", "image_pil": sample.image()}, text]}]
        for sample in dataset.samples
    ]
    answers = json.loads(saved.read_text()) if saved.exists() else {}

    def measure(key: float, value: float) -> np.ndarray:
        if (name := f"{key},{value}") not in answers:
            greedy = SamplingParams(temperature=0, max_tokens=max_tokens)
            params = steered(llm, greedy, {"lambda_k": key, "lambda_v": value})
            answers[name] = [output.outputs[0].text for output in llm.chat(chats, params)]
            saved.write_text(json.dumps(answers))
        pairs = zip(answers[name], dataset.samples, strict=True)
        return np.array([fractions(answer, sample, words) for answer, sample in pairs])

    plain = measure(0, 0)
    rows = [{"lambda_k": 0, "lambda_v": 0} | dict(zip(WORSE, percent(plain).round(1), strict=True))]
    metadata.recommended = None
    for key, value in LADDER:
        rows.append({"lambda_k": key, "lambda_v": value} | compare(measure(key, value), plain))
        print(json.dumps(rows[-1]), flush=True)
        if rows[-1]["harm"]:
            break
        metadata.recommended = Strengths.both(key, value)
    metadata.measured = {"images": len(chats), "max_tokens": max_tokens, "strengths": rows}
    vectors.save(file)
    print(f"Plain: {json.dumps(rows[0])}\nRecommended: {metadata.recommended}")


if __name__ == "__main__":
    main()
