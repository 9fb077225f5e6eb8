"""Asks a benchmark's questions under several settings, and keeps the replies in a folder."""

import base64
import hashlib
import mimetypes
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from tqdm import tqdm

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Benchmark, Question
from vllm_pti.evaluation.endpoint import Endpoint, Identity
from vllm_pti.evaluation.journal import Journal, digest
from vllm_pti.evaluation.mmhal import MMHal, rating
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
    """How every question is put."""

    decoding: str = "greedy"
    max_tokens: int | None = None
    system: str | None = None
    seed: int = 0
    extra_body: dict[str, Any] = field(default_factory=dict)


class Runner:
    """Without an endpoint, it only reads what the folder has."""

    def __init__(self, folder: Path, endpoint: Endpoint | None, concurrency: int = 32) -> None:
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

    def ask(self, benchmark: Benchmark, settings: dict[str, Any], protocol: Protocol) -> Answers:
        """`settings` are values of the `pti` field, by name."""
        if self.server.vectors is None and any(pti is not False for pti in settings.values()):
            raise PTIError("This server is not vllm-pti, so it would ignore --pti and --grid.")

        def body(question: Question, setting: str, url: str) -> dict[str, Any]:
            text = {"type": "text", "text": question.text}
            content = [{"type": "image_url", "image_url": {"url": url}}, text]
            system = [{"role": "system", "content": protocol.system}] if protocol.system else []
            request = {
                "model": self.server.model,
                "messages": [*system, {"role": "user", "content": content}],
                "max_tokens": protocol.max_tokens or benchmark.max_tokens,
                **DECODINGS[protocol.decoding],
            }
            # Each question has its own draws, the same in every setting.
            if request["temperature"]:
                source = [protocol.seed, self.image_digest(question.image), question.text]
                request["seed"] = int(digest(source)[:7], 16)
            pti = {} if self.server.vectors is None else {"pti": settings[setting]}
            return request | protocol.extra_body | pti

        def key(question: Question, setting: str) -> str:
            return digest(body(question, setting, self.image_digest(question.image)))

        def send(question: Question, setting: str) -> None:
            if not self.endpoint:
                raise PTIError(f"{self.journal.path} has no {setting} answer for {question.image}.")
            kind = mimetypes.guess_type(question.image)[0] or "image/jpeg"
            url = f"data:{kind};base64,{base64.b64encode(question.image.read_bytes()).decode()}"
            try:
                reply = self.endpoint.chat(body(question, setting, url))
            except PTIError as error:
                raise PTIError(f"{question.image}, {setting}: {error}") from None
            if settings[setting] is not False and not reply.pti:
                raise PTIError(
                    f"The server ignored `pti` in setting {setting}. Is it behind a proxy?"
                )
            self.journal.add(key(question, setting), setting, question, reply)

        # An image's requests go together, to share its place in the server's cache.
        by_image = sorted(benchmark.questions, key=lambda question: question.image)
        work = {key(q, setting): (q, setting) for q in by_image for setting in settings}
        self.run(
            send, [job for key, job in work.items() if key not in self.journal.replies], "Answers"
        )
        return {
            setting: [
                Answer(reply.text, reply.finish_reason == "length")
                for reply in (self.journal.replies[key(q, setting)] for q in benchmark.questions)
            ]
            for setting in settings
        }

    def judge(
        self, benchmark: MMHal, answers: Answers, model: str, judge: Endpoint | None
    ) -> Answers:
        """A judgement that fails is left out, and asked for again by the next run."""

        def body(question: Question, answer: Answer) -> dict[str, Any]:
            prompt = benchmark.judge_prompt(question, answer)
            return {"model": model, "messages": [{"role": "user", "content": prompt}]}

        def judgement(question: Question, answer: Answer) -> str | None:
            reply = self.journal.replies.get(digest(body(question, answer)))
            return reply.text if reply else None

        def send(endpoint: Endpoint, question: Question, answer: Answer) -> None:
            try:
                reply = endpoint.chat(body(question, answer))
            except PTIError as error:
                return tqdm.write(f"A judgement failed: {error}", sys.stderr)
            self.journal.add(digest(body(question, answer)), "judge", question, reply)

        rows = {
            name: list(zip(benchmark.questions, answers[name], strict=True)) for name in answers
        }
        work = {digest(body(*row)): row for setting in rows.values() for row in setting}
        if judge:
            due = [(judge, *row) for row in work.values() if rating(judgement(*row)) is None]
            self.run(send, due, "Judgements")
        return {
            name: [
                answer._replace(judgement=judgement(question, answer)) for question, answer in pairs
            ]
            for name, pairs in rows.items()
        }

    def run(self, send: Callable[..., None], jobs: Sequence[tuple], title: str) -> None:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            futures = [pool.submit(send, *job) for job in jobs]
            for future in tqdm(as_completed(futures), title, len(futures), disable=not futures):
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
