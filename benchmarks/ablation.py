"""The PTI paper's Table 5: CHAIR with one modality steered, at its last token or at all of them.

python -m benchmarks.ablation FILE --coco DIR
"""

from functools import partial

import click
import torch

from benchmarks.batch_decoding import Study, steer_rows, study_options
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.report import cell
from vllm_pti.evaluation.scores import score

METRICS = ("CHAIRs", "CHAIRi", "recall", "F1")


@click.command(help=__doc__)
@study_options
def main(**options) -> None:
    study = Study(**options)
    image, text, none = study.is_image, ~study.is_image, torch.zeros_like(study.is_image)
    last_image, last_text = (rows & (rows.cumsum(0) == rows.sum()) for rows in (image, text))
    settings = {
        "plain": (none, none),
        "text, last token": (last_text, none),
        "text, all tokens": (text, none),
        "image, last token": (none, last_image),
        "image, all tokens": (none, image),
        "PTI: last text, all image": (last_text, image),
    }

    def edit(text_rows, image_rows, rows):
        return steer_rows(steer_rows(rows, study.text, text_rows), study.image, image_rows)

    answers = {
        name: [description.answer for description in study.describe(partial(edit, *rows))]
        for name, rows in settings.items()
    }
    print("| steered |", *(f"{metric} |" for metric in METRICS))
    for name, scores in score(Chair(study.samples, study.words, [PROMPT]), answers).items():
        print(f"| {name} |", *(f"{cell(scores[metric])} |" for metric in METRICS))


if __name__ == "__main__":
    main()
