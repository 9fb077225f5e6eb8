"""Cuts a text into what is to be checked: its prose, and the string values of any JSON in it."""

import json
import re
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

OPENING = re.compile(r'\{(?=\s*")|\[(?=\s*["{\[])')
# A string that was cut off has no closing quote. Line breaks in one are a model's common slip.
TOKEN = re.compile(
    r'\s*(?:"((?:[^"\\]|\\.)*)"?|([\[\]{},:])|[-+.\dE]+|true|false|null)', re.I | re.S
)
CHARACTER = re.compile(r'\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]|.', re.S)
# Past these, the rest is read as prose, since every value would repeat a huge path.
MAX_DEPTH, MAX_KEY = 16, 100


class Passage(NamedTuple):
    text: str
    offsets: Sequence[int]  # In the whole text: of each character, and of the end.
    path: str | None = None  # A JSONPath, for a value.


def passages(text: str) -> Iterator[Passage]:
    at = 0
    while opening := OPENING.search(text, at):
        yield Passage(text[at : opening.start()], range(at, opening.start() + 1))
        at = yield from values(text, opening.start())
    yield Passage(text[at:], range(at, len(text) + 1))


def values(text: str, at: int) -> Generator[Passage, None, int]:
    """Returns where the JSON ends, or stops being JSON. `json` gives no offsets."""
    steps: list[int | str | None] = []  # An index, a key, or None where a key is due.
    while token := TOKEN.match(text, at):
        at, (string, mark) = token.end(), token.groups()
        if string is not None:
            passage = unescape(string, token.start(1))
            if steps[-1] is None:
                steps[-1] = passage.text
            else:
                yield passage._replace(path="$" + "".join(map(path_step, steps)))
        elif mark in ("{", "["):
            steps.append(None if mark == "{" else 0)
        elif mark == ",":
            steps[-1] = steps[-1] + 1 if isinstance(steps[-1], int) else None
        elif mark in ("}", "]"):
            steps.pop()
            if not steps:
                break
        if len(steps) > MAX_DEPTH or len(str(steps[-1])) > MAX_KEY:
            yield Passage(text[at:], range(at, len(text) + 1))
            return len(text)
    return at


def unescape(raw: str, start: int) -> Passage:
    found = list(CHARACTER.finditer(raw))
    text = "".join(json.loads(f'"{one[0]}"') if one[0][1:] else one[0] for one in found)
    return Passage(text, [*(start + one.start() for one in found), start + len(raw)])


def path_step(step: int | str | None) -> str:
    return f".{step}" if isinstance(step, str) and step.isidentifier() else json.dumps([step])
