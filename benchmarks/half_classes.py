"""Does a fit help with classes that it never heard of?

    python benchmarks/half_classes.py fit FILE.work --coco DIR -o HALF.safetensors
    python benchmarks/half_classes.py split OTHER_DIR OUTPUT
    vllm-pti eval chair --coco OUTPUT/odd ...

Classes are even or odd by their place in the folder's list of categories.
"""

import json
import shutil
from pathlib import Path

import click

from vllm_pti.calibration.calibrate import Calibration, Recipe
from vllm_pti.cli.options import coco_option, load_labelled, output_option
from vllm_pti.memory import keep_freed_memory
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors
from vllm_pti.words import ObjectWords


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("work", type=Path)
@coco_option(required=True)
@output_option
def fit(work: Path, coco: Path, output: Path) -> None:
    """Repeats a finished calibration's fit, on the same answers, with the even classes only."""
    dataset, words = load_labelled(coco, None, captions_suffice=False)
    plan = json.loads((work / "plan.json").read_bytes())
    del plan["data"]
    calibration = Calibration(Recipe(**plan), dataset, words, work, [])
    even = dataset.categories[::2]
    lessons = [
        lesson
        for lesson in calibration.gather_lessons()
        if lesson.verdict is None or all(m.category in even for m in words.find(lesson.prompt))
    ]

    calibration.words, calibration.work = ObjectWords(even), Path(f"{output}.work")
    calibration.work.mkdir(exist_ok=True)
    shutil.copy(work / "paper.safetensors", calibration.work)
    keep_freed_memory()
    calibration.fit(lessons)
    vectors = Vectors.load(calibration.file("fitted"))
    vectors.metadata.recommended = Strengths.both(1, 1)
    vectors.save(output)


@main.command()
@click.argument("source", type=Path)
@click.argument("output", type=Path)
def split(source: Path, output: Path) -> None:
    """Writes OUTPUT/even and OUTPUT/odd, which link to SOURCE's images and captions."""
    content = json.loads((source / "instances.json").read_bytes())
    for start, name in enumerate(["even", "odd"]):
        categories = content["categories"][start::2]
        ids = {category["id"] for category in categories}
        annotations = [row for row in content["annotations"] if row["category_id"] in ids]
        half = content | {"categories": categories, "annotations": annotations}
        (output / name).mkdir(parents=True)
        (output / name / "instances.json").write_text(json.dumps(half))
        for shared in ("images", "captions.json"):
            (output / name / shared).symlink_to((source / shared).resolve())


if __name__ == "__main__":
    main()
