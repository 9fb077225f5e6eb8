"""Every reply that a run has had, so that it can resume and be scored again."""

import hashlib
import json
from pathlib import Path
from threading import Lock
from typing import Any

from pydantic import BaseModel

from vllm_pti.evaluation.benchmark import Question
from vllm_pti.files import read_json_lines
from vllm_pti.sadt.report import Report


class Reply(BaseModel):
    text: str
    finish_reason: str | None
    pti: dict[str, Any] | None = None
    sadt: Report | None = None


class Entry(Reply):
    key: str  # The digest of the request. The rest is for people who read the file.
    setting: str
    image: str
    prompt: str


def digest(request: Any) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:32]


class Journal:
    """A JSON Lines file that only grows."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock()
        with path.open("ab+") as file:
            file.seek(0)
            whole, newline, rest = file.read().rpartition(b"\n")
            if is_json(rest):
                file.write(b"\n")
            else:  # An interruption cut the last line short.
                file.truncate(len(whole + newline))
        self.replies = {entry.key: entry for entry in read_json_lines(Entry, path)}

    def add(self, key: str, setting: str, question: Question, reply: Reply) -> None:
        image, prompt = str(question.image), question.text
        entry = Entry(**dict(reply), key=key, setting=setting, image=image, prompt=prompt)
        with self.lock, self.path.open("a", encoding="utf-8") as file:
            file.write(
                json.dumps(entry.model_dump(exclude_defaults=True) | {"pti": entry.pti}) + "\n"
            )
            self.replies[key] = entry


def is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
