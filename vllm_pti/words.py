"""Finds the names of object classes in English text, by CHAIR's rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_pti.errors import PTIError
from vllm_pti.files import read_lines

if TYPE_CHECKING:
    from vllm_pti.coco import Sample

CHAIR_SYNONYMS = Path(__file__).with_name("chair_synonyms.txt")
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
    "hot dog": None,  # These two count only where they are classes themselves.
    "teddy bear": None,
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


def read_synonyms(path: Path = CHAIR_SYNONYMS) -> dict[str, list[str]]:
    """Each class's words. A line is a class's name and then its other words."""
    synonyms: dict[str, list[str]] = {}
    for _, line in read_lines(path):
        words = [word for cell in re.split(r"[,;\t]", line) if (word := normal(cell.strip('" ')))]
        if words:
            synonyms.setdefault(words[0], []).extend(words)
    return synonyms


class WordFinder:
    """Finds phrases and their plurals, the longest first. One whose category is None is skipped."""

    def __init__(self, phrases: Mapping[str, str | None]) -> None:
        self.categories = {
            plural: category for phrase, category in phrases.items() for plural in plurals(phrase)
        } | dict(phrases)
        # Trying only the phrases with the right first letter is several times as fast.
        by_letter = defaultdict(list)
        for phrase in sorted(filter(None, self.categories), key=len, reverse=True):
            by_letter[phrase[0].lower()[0]].append(r"[\s_-]+".join(map(re.escape, phrase.split())))
        choices = (f"(?={re.escape(a)})(?:{'|'.join(same)})" for a, same in by_letter.items())
        self.pattern = re.compile(rf"(?<!\w)(?:{'|'.join(choices)})(?!\w)", re.IGNORECASE)

    def find(self, text: str) -> list[Mention]:
        return [
            Mention(category, *match.span())
            for match in self.pattern.finditer(text)
            if (category := self.categories.get(normal(match[0])))
        ]


class ObjectWords(WordFinder):
    """The words for some classes: their own names, and their synonyms."""

    def __init__(self, categories: Iterable[str], synonyms_file: Path | None = None) -> None:
        synonyms = read_synonyms(synonyms_file or CHAIR_SYNONYMS)
        names = {normal(category): category for category in categories if normal(category)}
        if synonyms_file and not names.keys() & synonyms.keys():
            raise PTIError(f"No line of {synonyms_file} starts with one of the folder's classes.")
        words = {word: names[name] for name in names for word in synonyms.get(name, [])} | names
        super().__init__(
            {phrase: words.get(word or "") for phrase, word in PHRASES.items()} | words
        )

    def find(self, text: str) -> list[Mention]:
        mentions = super().find(text)
        if any(normal(text[start:end]).startswith("toilet") for _, start, end in mentions):
            # A toilet's seat is no chair.
            return [m for m in mentions if not normal(text[m.start : m.end]).startswith("seat")]
        return mentions

    def present(self, sample: Sample) -> set[str]:
        """CHAIR's truth: the annotated classes, and those that a caption names."""
        named = {mention.category for caption in sample.captions for mention in self.find(caption)}
        return sample.categories | named
