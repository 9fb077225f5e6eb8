"""POPE: "Is there a dog in the image?", with absent objects chosen three ways."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from vllm_pti.coco import Dataset, Sample
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Question
from vllm_pti.evaluation.yes_no import YesNo
from vllm_pti.files import Folder, read_json_lines
from vllm_pti.words import ObjectWords

SPLITS = ("random", "popular", "adversarial")
PER_IMAGE = 3


class Line(BaseModel):
    image: str
    text: str
    label: Literal["yes", "no"]


def is_there(category: str) -> str:
    name = " ".join(category.replace("_", " ").split())
    return (
        f"Is there {'an' if name.lower().startswith(tuple('aeiou')) else 'a'} {name} in the image?"
    )


@dataclass
class Pope(YesNo):
    questions: list[Question]

    name = "pope"
    unclear = True  # As in POPE's own scorer.

    @classmethod
    def read(cls, folder: Path, images: Folder) -> Pope:
        paths = sorted(folder.glob("*pope_*.json*"))
        if not paths:
            raise PTIError(f"{folder} has no POPE file, such as coco_pope_random.json.")
        return cls(
            [
                Question(images.find(line.image, path), line.text, line.label == "yes", split)
                for path in paths
                for split in [path.stem.removeprefix("coco_").replace("pope_", "")]
                for line in read_json_lines(Line, path)
            ]
        )

    @classmethod
    def build(cls, dataset: Dataset, samples: Iterable[Sample], words: ObjectWords) -> Pope:
        """Asks of each sample up to three objects that it has, and in each split as many others."""
        popularity = Counter(name for sample in dataset.samples for name in sample.categories)
        company = dataset.company()
        questions = []
        for sample in samples:
            rng = random.Random(sample.picture.id)
            absent = sorted(set(dataset.categories) - words.present(sample))
            count = min(PER_IMAGE, len(sample.categories), len(absent))
            present = rng.sample(sorted(sample.categories), count)
            rng.shuffle(absent)
            rankings: Sequence[list[str]] = [
                absent,
                sorted(absent, key=lambda name: -popularity[name]),
                sorted(absent, key=lambda name: -sum(company[name, other] for other in present)),
            ]
            for split, ranking in zip(SPLITS, rankings, strict=True):
                for name in present + ranking[:count]:
                    questions.append(Question(sample.path, is_there(name), name in present, split))
        return cls(questions)
