"""Finds the objects that a text says are there."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_pti.sadt.grammar import Word, is_foreign, noun_runs, sentences
from vllm_pti.sadt.passages import Passage, passages
from vllm_pti.sadt.things import NOUNS, things
from vllm_pti.words import WordFinder, normal

COMPOUNDS = WordFinder({name: name for name in NOUNS["compounds"]})


class Claim(NamedTuple):
    name: str  # The same for each mention of one object.
    start: int
    end: int
    path: str | None


class Claims(NamedTuple):
    found: list[Claim]
    foreign: bool  # Some of the text is not English, so it may claim more.


def find_claims(text: str, objects: Sequence[str] | None = None) -> Claims:
    """Of any object, or of only the listed `objects`."""
    parsed = [(passage, list(sentences(passage.text))) for passage in passages(text)]
    if objects:
        finder = WordFinder({normal(name).strip(): name for name in objects})
        return Claims([claim for pair in parsed for claim in listed(*pair, finder)], False)

    english = [(p, words) for p, each in parsed for words in each if not is_foreign(words)]
    physical = things().among({w.singular for _, words in english for w in words if w.is_noun})
    found = [claim for pair in parsed for claim in listed(*pair, COMPOUNDS)]
    taken = {offset for claim in found for offset in range(claim.start, claim.end)}
    others = (claim for pair in english for claim in named(*pair, physical))
    found += (claim for claim in others if taken.isdisjoint(range(claim.start, claim.end)))
    foreign = len(english) < sum(len(each) for _, each in parsed)
    return Claims(sorted(found, key=lambda claim: claim.start), foreign)


def claim(name: str, passage: Passage, start: int, end: int) -> Claim:
    return Claim(name, passage.offsets[start], passage.offsets[end], passage.path)


def listed(passage: Passage, parsed: list[list[Word]], finder: WordFinder) -> Iterator[Claim]:
    denied = {word.start for words in parsed for word in words if word.denied}
    for name, start, end in finder.find(passage.text):
        if denied.isdisjoint(range(start, end)):
            yield claim(name, passage, start, end)


def named(passage: Passage, words: list[Word], physical: set[str]) -> Iterator[Claim]:
    """The last thing in each run of nouns, with the noun before it: "coffee table"."""
    for run in noun_runs(words):
        while run and run[-1].singular not in physical:
            run.pop()
        if run and not run[-1].denied and (run[1:] or run[0].text not in NOUNS["uncounted"]):
            *modifier, head = run[-2:]
            name = " ".join([*(word.text for word in modifier), head.singular])
            yield claim(name, passage, run[-2:][0].start, head.end)
