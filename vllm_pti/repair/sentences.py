"""Cuts prose into sentences, and joins what is left when some are replaced."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

ENDING = r"""(?<!\d)(?<!\b[A-Z])(?<!\b[DMS][rst])(?<!e\.g)[.!?]["\u201d')*]*"""
BOUNDARY = re.compile(rf"(?<=\S)(?=[ \t]*\n)|{ENDING}(?=\s+[^\sa-z])")
FINISHED = re.compile(rf"{ENDING}\s*$")
# Such a sentence means nothing without the one before it.
DEPENDENT = re.compile(r" +(?:It|Its|They|Their|These|He|His|She|Her|Both|Each)\b")


def split(text: str) -> list[str]:
    """Sentences and lines, each with the space before it. They add up to `text`."""
    cuts = [0]
    for at in (match.end() for match in BOUNDARY.finditer(text.rstrip())):
        sentence = text[cuts[-1] : at]
        is_open = sentence.count('"') % 2 or sentence.count("(") > sentence.count(")")
        ends_line = "\n" in space_at(text, at)
        if sentence.strip() and (ends_line or not (is_open or DEPENDENT.match(text, at))):
            cuts.append(at)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)]) if start < end]


def space_at(text: str, at: int = 0) -> str:
    return text[at : len(text) - len(text[at:].lstrip())]


def is_finished(sentence: str) -> bool:
    return bool(FINISHED.search(sentence))


def gaps(sentences: Sequence[str], offsets: Iterable[int]) -> list[range]:
    """The runs of sentences that hold any of those offsets into their text."""
    runs: list[range] = []
    start, offsets = 0, list(offsets)
    for index, sentence in enumerate(sentences):
        if any(start <= offset < start + len(sentence) for offset in offsets):
            first = runs.pop().start if runs and runs[-1].stop == index else index
            runs.append(range(first, index + 1))
        start += len(sentence)
    return runs


def splice(sentences: Sequence[str], fills: dict[range, str]) -> str:
    """A sentence after a gap that stays empty inherits the start of the text, or of its line."""
    text, at = "", 0
    for gap, fill in [*fills.items(), (range(len(sentences), len(sentences)), "")]:
        text += "".join(sentences[at : gap.start]) + fill
        at = gap.stop
        if at < len(sentences):
            spaces = [space_at(sentence) for sentence in sentences[gap.start : at + 1]]
            breaks = [space for space in spaces if "\n" in space]
            if not text:
                space = space_at(sentences[0])
            else:
                space = breaks[-1] if breaks and not is_finished(fill) else spaces[-1]
            text += (space or " " * bool(text)) + sentences[at].lstrip()
            at += 1
    return text
