"""Asks a benchmark's questions under several settings, and keeps the replies in a folder."""

import base64
import hashlib
import mimetypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from tqdm import tqdm

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Question
from vllm_pti.evaluation.endpoint import Endpoint, Identity
from vllm_pti.evaluation.journal import Journal, digest
from vllm_pti.files import read_json, write_atomically

FORMAT_VERSION = 1
PLAIN = "plain"
# As in the PTI paper.
DECODINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "nucleus": {"temperature": 1, "top_p": 1},
    "beam": {"temperature": 0, "use_beam_search": True, "n": 5},
}

Answers = dict[str, list[Answer]]  # By setting, in the order of the benchmark's questions.


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    server: Identity


@dataclass(frozen=True)
class Protocol:
    """How a question is put."""

    decoding: str
    max_tokens: int
    system: str | None = None
    seed: int = 0
    extra_body: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def at(cls, temperature: float, max_tokens: int) -> "Protocol":
        decoding = "nucleus" if temperature else "greedy"
        return cls(decoding, max_tokens, extra_body={"temperature": temperature})


class Runner:
    """Without an endpoint, it only reads what the folder has."""

    def __init__(self, folder: Path, endpoint: Endpoint | None, concurrency: int) -> None:
        self.endpoint, self.concurrency = endpoint, concurrency
        path, identity = folder / "run.json", endpoint and endpoint.identify()
        if identity and not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(path, Manifest(server=identity).model_dump_json(indent=2).encode())
        manifest = read_json(Manifest, path)
        if manifest.format_version != FORMAT_VERSION:
            raise PTIError(
                f"{path} has format version {manifest.format_version}, from a later release."
            )
        if identity and identity != manifest.server:
            raise PTIError(f"{folder} holds the answers of another model or other vectors.")
        self.server, self.journal = manifest.server, Journal(folder / "answers.jsonl")
        self.image_digest = cache(lambda image: hashlib.sha256(image.read_bytes()).hexdigest())

    def ask(self, asked: Sequence[tuple[Question, Protocol]], settings: dict[str, Any]) -> Answers:
        """`settings` are values of the `pti` field, by name."""
        if self.server.vectors is None and any(pti is not False for pti in settings.values()):
            raise PTIError("This server is not vllm-pti, so it would ignore --pti and --grid.")

        def send(key: str, question: Question, protocol: Protocol, setting: str) -> None:
            if not self.endpoint:
                raise PTIError(f"{self.journal.path} has no {setting} answer for {question.image}.")
            kind = mimetypes.guess_type(question.image)[0] or "image/jpeg"
            url = f"data:{kind};base64,{base64.b64encode(question.image.read_bytes()).decode()}"
            try:
                reply = self.endpoint.chat(self.body(question, settings[setting], protocol, url))
            except PTIError as error:
                raise PTIError(f"{question.image}, {setting}: {error}") from None
            if settings[setting] is not False and not reply.pti:
                raise PTIError(
                    f"The server ignored `pti` in setting {setting}. Is it behind a proxy?"
                )
            self.journal.add(key, setting, question, reply)

        jobs = [
            (digest(self.body(q, pti, protocol, self.image_digest(q.image))), q, protocol, setting)
            for setting, pti in settings.items()
            for q, protocol in asked
        ]
        due = {job[0]: job for job in jobs if job[0] not in self.journal.replies}
        # An image's requests go together, to share its place in the server's cache.
        self.run(send, sorted(due.values(), key=lambda job: job[1].image), "Answers")
        answers: Answers = {setting: [] for setting in settings}
        for key, *_, setting in jobs:
            reply = self.journal.replies[key]
            answers[setting].append(Answer(reply.text, reply.finish_reason == "length"))
        return answers

    def body(self, question: Question, pti: Any, protocol: Protocol, url: str) -> dict[str, Any]:
        text = {"type": "text", "text": question.text}
        content = [{"type": "image_url", "image_url": {"url": url}}, text]
        system = [{"role": "system", "content": protocol.system}] if protocol.system else []
        request = {
            "model": self.server.model,
            "messages": [*system, {"role": "user", "content": content}],
            "max_tokens": protocol.max_tokens,
            **DECODINGS[protocol.decoding],
        }
        # Each question has its own draws, the same in every setting.
        if request["temperature"]:
            source = [protocol.seed, self.image_digest(question.image), question.text]
            request["seed"] = int(digest(source)[:7], 16)
        return request | protocol.extra_body | ({} if self.server.vectors is None else {"pti": pti})

    def run(self, send: Callable[..., None], jobs: Sequence[tuple], title: str) -> None:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            futures = [pool.submit(send, *job) for job in jobs]
            for future in tqdm(as_completed(futures), title, len(futures), disable=not futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
