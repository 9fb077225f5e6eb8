"""Finds the names of object classes in English text, by CHAIR's rules."""

import re
from collections.abc import Iterable
from importlib.resources import files
from typing import NamedTuple

IRREGULAR_PLURALS = {
    "calf": "calves",
    "child": "children",
    "goose": "geese",
    "knife": "knives",
    "man": "men",
    "mouse": "mice",
    "shelf": "shelves",
    "thief": "thieves",
}
ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub"
# Phrases in which a listed word names no object of its own, and the word that each stands for.
PHRASES = {
    "home plate": None,
    "train track": None,
    "toilet seat": "toilet",
    "passenger jet": "jet",
    "passenger train": "train",
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in ANIMALS.split()},
}


class Mention(NamedTuple):
    category: str
    start: int
    end: int


def normal(phrase: str) -> str:
    return " ".join(re.split(r"[\s_-]+", phrase.strip().lower()))


def plurals(phrase: str) -> list[str]:
    forms = [f"{phrase}es" if phrase.endswith(("s", "x", "ch", "sh")) else f"{phrase}s"]
    if re.search("[^aeiou]y$", phrase):
        forms.append(f"{phrase[:-1]}ies")
    endings = IRREGULAR_PLURALS.items()
    return forms + [
        phrase.removesuffix(one) + many for one, many in endings if phrase.endswith(one)
    ]


def chair_synonyms() -> dict[str, list[str]]:
    """Each COCO class's words."""
    text = files("vllm_pti").joinpath("chair_synonyms.txt").read_text(encoding="utf-8")
    rows = [[normal(word) for word in line.split(",")] for line in text.splitlines()]
    return {row[0]: row for row in rows}


class ObjectWords:
    """The words for some classes: their own names, and CHAIR's synonyms for COCO's classes."""

    def __init__(self, categories: Iterable[str]) -> None:
        synonyms = chair_synonyms()
        names = {normal(category): category for category in categories}
        words = {word: names[name] for name in names for word in synonyms.get(name, [])} | names
        phrases = {phrase: words.get(word or "") for phrase, word in PHRASES.items()} | words
        self.categories = {
            plural: category for phrase, category in phrases.items() for plural in plurals(phrase)
        } | phrases
        longest_first = sorted(filter(None, self.categories), key=len, reverse=True)
        choices = (r"[\s_-]+".join(map(re.escape, phrase.split())) for phrase in longest_first)
        self.pattern = re.compile(rf"(?<!\w)(?:{'|'.join(choices)})(?!\w)", re.IGNORECASE)

    def find(self, text: str) -> list[Mention]:
        return [
            Mention(category, *match.span())
            for match in self.pattern.finditer(text)
            if (category := self.categories.get(normal(match[0])))
        ]
