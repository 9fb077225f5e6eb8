"""The PTI paper's Figure 5b: attention on the image over an answer, and on the objects' masks.

    python -m benchmarks.attention FILE --coco DIR [--heads heads.json]

The first is the share of attention on the image, averaged over layers and heads, in each fifth of
the answer. The second is the share of that which falls on tokens at least half covered by an
object. Brackets are 95% bootstrap intervals over images, of the paired change from plain.
"""

import json
import math
from pathlib import Path

import click
import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from benchmarks.batch_decoding import Study, steer_rows, study_options
from vllm_pti.evaluation.benchmark import Metric
from vllm_pti.evaluation.report import cell
from vllm_pti.evaluation.scores import compare, resampling

STAGES = 5


@click.command(help=__doc__)
@study_options
@click.option("--heads", type=Path, help="Where to write each head's change on the objects.")
def main(heads: Path | None, **options) -> None:
    study = Study(**options)
    side = math.isqrt(int(study.is_image.sum()))
    masks = [torch.from_numpy(sample.mask())[None].float() for sample in study.samples]
    objects = torch.stack([adaptive_avg_pool2d(mask, side).flatten() >= 0.5 for mask in masks])
    keys = torch.stack([study.image[0], 0 * study.image[1]])
    last = torch.arange(len(study.is_image), device=keys.device) == len(study.is_image) - 1
    edits = {
        "plain": lambda rows: rows,
        "image keys": lambda rows: steer_rows(rows, keys, study.is_image),
        "PTI": lambda rows: steer_rows(
            steer_rows(rows, study.text, last), study.image, study.is_image
        ),
    }

    columns, by_head, weights = {}, {}, resampling(len(objects)) / len(objects)
    for name, edit in edits.items():
        by_image, on_objects = [], []
        for (_, attention), covered in zip(study.describe(edit, True), objects, strict=True):
            on_image = attention.sum(-1)
            on_objects.append((attention[..., covered].sum(-1) / on_image).nanmean(0))
            stages = adaptive_avg_pool2d(on_image.mean((1, 2))[None, None], (1, STAGES))
            by_image.append([*stages.flatten(), on_objects[-1].nanmean()])
        columns[name] = [Metric(values) for values in (100 * weights @ np.array(by_image)).T]
        by_head[name] = torch.stack(on_objects).nanmean(0)

    print("| steered |", *(f"fifth {n + 1} |" for n in range(STAGES)), "on objects |")
    for name, row in columns.items():
        baselines = [None] * len(row) if name == "plain" else columns["plain"]
        scores = map(compare, row, baselines, strict=True)
        print(f"| {name} |", *(f"{cell(score)} |" for score in scores))
    print(f"Objects cover {objects.float().mean():.1%} of the image tokens.")
    shifts = {name: by_head[name] - by_head["plain"] for name in list(edits)[1:]}
    for name, shift in shifts.items():
        print(f"{name}: {(shift > 0).float().mean():.0%} of the heads look more at the objects.")
    if heads:
        heads.write_text(json.dumps({name: shift.tolist() for name, shift in shifts.items()}))


if __name__ == "__main__":
    main()
