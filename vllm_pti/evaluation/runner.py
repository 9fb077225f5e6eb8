"""Asks a benchmark's questions under several settings, and keeps the replies in a folder."""

import base64
import hashlib
import mimetypes
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
from tqdm import tqdm

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Question
from vllm_pti.evaluation.endpoint import Endpoint, Identity
from vllm_pti.evaluation.journal import Journal, Reply, digest
from vllm_pti.files import read_json, write_atomically
from vllm_pti.sadt.report import Report

FORMAT_VERSION = 1
PLAIN = "plain"
# As in the PTI paper.
DECODINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "nucleus": {"temperature": 1, "top_p": 1},
    "beam": {"temperature": 0, "use_beam_search": True, "n": 5},
}

type Answers = dict[str, list[Answer]]  # By setting, in the order of the benchmark's questions.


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
    def at(cls, temperature: float, max_tokens: int) -> Protocol:
        decoding = "nucleus" if temperature else "greedy"
        return cls(decoding, max_tokens, extra_body={"temperature": temperature})


class Job(NamedTuple):
    setting: str
    question: Question
    system: str | None
    fields: dict[str, Any]  # Of the request, beside its messages.
    pti: Any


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

    def ask(
        self,
        asked: Sequence[tuple[Question, Protocol]],
        settings: dict[str, Any],
        repairs: Mapping[str, Any] | None = None,
    ) -> Answers:
        """`settings` are values of `pti`, by name. `repairs` give some of them one of `sadt`."""
        sadt = {setting: {"sadt": value} for setting, value in (repairs or {}).items()}
        jobs = [
            Job(setting, q, protocol.system, self.fields(q, protocol) | sadt.get(setting, {}), pti)
            for setting, pti in settings.items()
            for q, protocol in asked
        ]
        answers: Answers = {setting: [] for setting in settings}
        for job, reply in zip(jobs, self.send(jobs, Endpoint.chat, "Answers"), strict=True):
            reports = {"repair": reply.sadt} if reply.sadt else {}
            answers[job.setting].append(
                Answer(reply.text, reply.finish_reason == "length", reports=reports)
            )
        return answers

    def check(self, jobs: Sequence[Job]) -> list[Report]:
        """Each job's fields are a text, and options for its check."""
        return [reply.sadt for reply in self.send(jobs, Endpoint.detect, "Checks") if reply.sadt]

    def send(
        self, jobs: Sequence[Job], route: Callable[[Endpoint, Any], Reply], title: str
    ) -> list[Reply]:
        if self.server.vectors is None and any(
            job.pti is not False or job.fields.keys() & {"sadt", "text"} for job in jobs
        ):
            raise PTIError("This server is not vllm-pti, so it can neither steer nor check.")

        def send(key: str, job: Job) -> None:
            setting, image = job.setting, job.question.image
            if not self.endpoint:
                raise PTIError(f"{self.journal.path} has no {setting} answer for {image}.")
            kind = mimetypes.guess_type(image)[0] or "image/jpeg"
            url = f"data:{kind};base64,{base64.b64encode(image.read_bytes()).decode()}"
            try:
                reply = route(self.endpoint, self.body(job, url))
            except PTIError as error:
                raise PTIError(f"{image}, {setting}: {error}") from None
            for name, asked in (("pti", job.pti is not False), ("sadt", job.fields.get("sadt"))):
                if asked and not getattr(reply, name):
                    raise PTIError(
                        f"The server ignored `{name}` in setting {setting}. Is it behind a proxy?"
                    )
            self.journal.add(key, setting, job.question, reply)

        keys = [digest(self.body(job, self.image_digest(job.question.image))) for job in jobs]
        due = {
            key: job for key, job in zip(keys, jobs, strict=True) if key not in self.journal.replies
        }
        # An image's requests go together, to share its place in the server's cache.
        self.run(send, sorted(due.items(), key=lambda pair: pair[1].question.image), title)
        return [self.journal.replies[key] for key in keys]

    def fields(self, question: Question, protocol: Protocol) -> dict[str, Any]:
        fields = {"max_tokens": protocol.max_tokens, **DECODINGS[protocol.decoding]}
        # Each question has its own draws, the same in every setting.
        if fields["temperature"]:
            source = [protocol.seed, self.image_digest(question.image), question.text]
            fields["seed"] = int(digest(source)[:7], 16)
        return fields | protocol.extra_body

    def body(self, job: Job, url: str) -> dict[str, Any]:
        text = {"type": "text", "text": job.question.text}
        content = [{"type": "image_url", "image_url": {"url": url}}, text]
        system = [{"role": "system", "content": job.system}] if job.system else []
        messages = [*system, {"role": "user", "content": content}]
        pti = {} if self.server.vectors is None else {"pti": job.pti}
        return {"model": self.server.model, "messages": messages, **job.fields, **pti}

    def run(self, send: Callable[..., None], jobs: Sequence[tuple], title: str) -> None:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            futures = [pool.submit(send, *job) for job in jobs]
            for future in tqdm(as_completed(futures), title, len(futures), disable=not futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
