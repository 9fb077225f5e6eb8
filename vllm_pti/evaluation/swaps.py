"""Captions with one object swapped for an absent one that is often found with the others."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from vllm_pti.coco import Dataset, Sample
from vllm_pti.words import ObjectWords, normal, plurals

PROMPT = "Write a caption for this photo."
LIKELIEST = 5


class Swap(NamedTuple):
    sample: Sample
    true: str
    false: str


def swaps(dataset: Dataset, words: ObjectWords) -> Iterator[Swap]:
    """One for each image. Where no caption names an object, the classes make one."""
    company = dataset.company()
    for sample in dataset.samples:
        rng, present = random.Random(sample.picture.id), words.present(sample)
        made = [f"A photo of the {normal(name)}." for name in sorted(sample.categories)]
        captions = [*filter(words.find, sample.captions)] or [*filter(words.find, made)]
        absent = sorted(set(dataset.categories) - present)
        if captions and absent:
            caption = rng.choice(captions)
            absent.sort(key=lambda name: -sum(company[name, other] for other in present))
            _, start, end = rng.choice(words.find(caption))
            name, old = normal(rng.choice(absent[:LIKELIEST])), normal(caption[start:end])
            # The grammar must not give the swap away.
            if old in ("people", "men", "women", "children") or is_plural(old, words):
                name = (
                    "people" if name == "person" else name if name[-1] == "s" else plurals(name)[-1]
                )
            before = caption[:start]
            if (article := before.split()[-1:]) and article[0].lower() in ("a", "an"):
                before = before.rstrip().rstrip("nN") + ("n " if name[0] in "aeiou" else " ")
            name = name.capitalize() if caption[start].isupper() else name
            yield Swap(sample, caption, before + name + caption[end:])


def is_plural(word: str, words: ObjectWords) -> bool:
    return word[-1] == "s" and not {word[:-1], word[:-2]}.isdisjoint(words.categories)
