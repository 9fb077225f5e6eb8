"""Users' files: read with errors that name the cause, and written so that nothing is lost."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path

from pydantic import BaseModel

from vllm_pti.errors import PTIError, parse


def write_atomically(path: Path, content: bytes) -> None:
    """A failure leaves an earlier file whole."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise PTIError(f"{path} cannot be read as UTF-8 text: {error}") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return [row for row in enumerate(read_text(path).split("\n"), 1) if row[1].strip()]


def read_json[Model: BaseModel](model: type[Model], path: Path) -> Model:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PTIError(f"{path} cannot be read as JSON: {error}") from None
    return parse(model, data, str(path))


def read_json_lines[Model: BaseModel](model: type[Model], path: Path) -> list[Model]:
    rows = []
    for number, line in read_lines(path):
        try:
            rows.append(parse(model, json.loads(line), f"{path}, line {number}"))
        except json.JSONDecodeError as error:
            raise PTIError(f"{path}, line {number}, is not one JSON object: {error.msg}") from None
    return rows


class Folder:
    """Every file below `root`, by name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, list[Path]] = defaultdict(list)
        for folder, _, names in os.walk(root, followlinks=True):
            for name in names:
                self.files[name].append(Path(folder, name))

    def find(self, image: str, source: Path, hint: str = "") -> Path:
        """The file whose path ends most like `image`, which may be from another machine.

        `source` is the file that lists it. Among equals, one in a folder named `hint` wins.
        """
        parts = tuple(re.split(r"[\\/]", image))
        by_match = defaultdict(list)
        for path in self.files.get(parts[-1], []):
            shared = sum(path.parts[-n:] == parts[-n:] for n in range(1, len(parts) + 1))
            by_match[path == source.parent.joinpath(*parts), shared, hint in path.parts].append(
                path
            )
        if not by_match:
            raise PTIError(f"Image {image}, listed in {source}, is missing from {self.root}.")
        best, *others = sorted(by_match[max(by_match)])
        if others:
            raise PTIError(f"Image {image}, listed in {source}, could be {best} or {others[0]}.")
        return best
