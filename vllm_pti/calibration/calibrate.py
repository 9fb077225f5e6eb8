"""The stages of a calibration. Each keeps its result in a work folder, and is not done twice."""

import gc
import hashlib
import json
import math
import os
import random
import secrets
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import click
import torch

from vllm_pti.calibration.choice import Figures, best, objections
from vllm_pti.calibration.fit import Schedule, fit
from vllm_pti.calibration.lessons import PROMPTS, make_lessons
from vllm_pti.calibration.rewards import Rewards, Weights
from vllm_pti.coco import Dataset
from vllm_pti.contrasts import PROMPT
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Question
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.endpoint import Endpoint
from vllm_pti.evaluation.journal import digest
from vllm_pti.evaluation.pope import Pope
from vllm_pti.evaluation.runner import PLAIN, Protocol, Runner
from vllm_pti.evaluation.scores import score
from vllm_pti.extract import extract
from vllm_pti.files import write_atomically
from vllm_pti.local_model import LocalModel
from vllm_pti.local_server import local_server
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors
from vllm_pti.words import ObjectWords

Result = TypeVar("Result")

MIN_IMAGES = 8
HELD_BACK = 0.25
LESSON_TOKENS = 320
# Settings are compared on the paper's prompt and on two that fitting never sees.
TRIAL_PROMPTS = [PROMPT, "What does this picture show? Be thorough.", "Tell me about this photo."]
# (λk, λv) to try, for each kind of directions.
CANDIDATES = {
    "paper": [(0.02, 0.12), (0.1, 0.2), (0.1, 0.6)],
    "fitted": [(0.7, 0.7), (1.0, 1.0), (1.3, 1.3)],
}


@dataclass(frozen=True)
class Recipe:
    model: str
    preprocessing: dict[str, Any]
    dtype: str
    seed: int
    passes: int
    max_tokens: int


class Calibration:
    def __init__(
        self, recipe: Recipe, dataset: Dataset, words: ObjectWords, work: Path, flags: list[str]
    ) -> None:
        """`flags` go to the servers that it starts."""
        self.recipe, self.words, self.work, self.flags = recipe, words, work, flags
        samples = [sample for sample in dataset.samples if sample.annotations]
        if len(samples) < MIN_IMAGES:
            raise PTIError(
                f"Calibration needs {MIN_IMAGES} annotated images, and has {len(samples)}."
            )
        samples.sort(key=lambda sample: sample.picture.id)
        contents = [
            (
                hashlib.sha256(s.image().tobytes() + s.mask().tobytes()).hexdigest(),
                sorted(words.present(s)),
            )
            for s in samples
        ]
        self.claim_work_folder(asdict(recipe) | {"data": digest([contents, words.categories])})

        random.Random(recipe.seed).shuffle(samples)
        split = math.ceil(HELD_BACK * len(samples))
        held, self.fitting = samples[:split], Dataset(samples[split:], dataset.categories)
        self.chair, self.pope = Chair(held, words, TRIAL_PROMPTS), Pope.build(dataset, held, words)

    def claim_work_folder(self, plan: dict[str, Any]) -> None:
        path, content = self.work / "plan.json", json.dumps(plan, indent=2).encode()
        self.work.mkdir(exist_ok=True)
        if path.exists() and path.read_bytes() != content:
            raise PTIError(f"{self.work} is from other data or options. Remove it, or change -o.")
        write_atomically(path, content)

    def run(self) -> Vectors:
        """The best directions. They recommend no strengths if none passed the guards."""
        paper = self.made("paper", self.extract)
        descriptions, trials = self.served(
            "paper", lambda r: (self.describe(r), self.try_out(r, "paper"))
        )
        fitted = self.made("fitted", lambda local: self.fit(local, descriptions, paper.shape))
        trials |= self.served("fitted", lambda runner: self.try_out(runner, "fitted"))

        plain = trials.pop(PLAIN)
        winner = best(trials, plain)
        kind, *strengths = (winner or "fitted").split()
        vectors = {"paper": paper, "fitted": fitted}[kind]
        vectors.metadata.recommended = Strengths.both(*map(float, strengths)) if winner else None
        rows = {name: {**row, "objections": objections(row, plain)} for name, row in trials.items()}
        vectors.metadata.measured = {
            "held_back_images": len(self.chair.questions) // len(TRIAL_PROMPTS),
            "max_tokens": self.recipe.max_tokens,
            "chosen": winner,
            "settings": {PLAIN: plain, **rows},
        }
        return vectors

    def made(self, kind: str, make: Callable[[LocalModel], Vectors]) -> Vectors:
        if not (path := self.work / f"{kind}.safetensors").exists():
            make(LocalModel(self.recipe.model, self.recipe.preprocessing, self.recipe.dtype)).save(
                path
            )
            gc.collect()  # A server needs the memory next.
            torch.cuda.empty_cache()
        return Vectors.load(path)

    def served(self, kind: str, job: Callable[[Runner], Result]) -> Result:
        """Answers come from the engine that will serve the directions."""
        folder, recipe = self.work / kind, self.recipe
        if (done := folder / "done").exists():
            return job(Runner(folder, None))
        click.echo(f"Starting a server for the {kind} directions.", err=True)
        command = [sys.executable, "-m", "vllm_pti.cli", "serve", recipe.model, "--enforce-eager"]
        command += ["--vectors", f"{kind}={self.work / kind}.safetensors", "--dtype", recipe.dtype]
        command += ["--mm-processor-kwargs", json.dumps(recipe.preprocessing), "--block-size", "32"]
        command += [
            "--max-num-seqs",
            "128",
            "--max-num-batched-tokens",
            "16384",
            "--skip-mm-profiling",
        ]
        env = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", **os.environ}
        env["VLLM_API_KEY"] = secrets.token_hex()
        with local_server([*command, *self.flags], self.work / f"{kind}.log", env) as server:
            result = job(Runner(folder, Endpoint(server.url, env["VLLM_API_KEY"]), 128))
        done.touch()
        return result

    def extract(self, local: LocalModel) -> Vectors:
        return extract(lambda: local, self.fitting, self.words, seed=self.recipe.seed)

    def describe(self, runner: Runner) -> list[tuple[Question, Answer]]:
        """Four plain answers for each fitting image: two greedy, and two sampled."""
        rng = random.Random(self.recipe.seed)
        descriptions: list[tuple[Question, Answer]] = []
        max_tokens = min(LESSON_TOKENS, self.recipe.max_tokens)
        for temperature in (0, 0.7):
            chair = Chair([], self.words, [])
            for sample in self.fitting.samples:
                prompts = (
                    [PROMPT, rng.choice(PROMPTS[1:])] if not temperature else rng.sample(PROMPTS, 2)
                )
                chair.questions += Chair([sample], self.words, prompts).questions
            decoding = "nucleus" if temperature else "greedy"
            protocol = Protocol(decoding, max_tokens, extra_body={"temperature": temperature})
            answers = runner.ask(chair, {PLAIN: False}, protocol)[PLAIN]
            descriptions += zip(chair.questions, answers, strict=True)
        return descriptions

    def fit(
        self, local: LocalModel, descriptions: list[tuple[Question, Answer]], shape: tuple[int, ...]
    ) -> Vectors:
        recipe, samples, weights, schedule = (
            self.recipe,
            self.fitting.samples,
            Weights(),
            Schedule(),
        )
        yes_or_no = Pope.build(self.fitting, samples, self.words).questions
        rng = random.Random(recipe.seed)
        lessons = make_lessons(samples, self.words, descriptions, yes_or_no, recipe.passes, rng)
        rewards = Rewards(local.processor.tokenizer, self.words, weights)
        directions = fit(local, lessons, rewards, shape, self.work / "fit.pt", schedule)
        made = {
            "by": "calibrate",
            "images": len(samples),
            "passes": recipe.passes,
            "seed": recipe.seed,
        }
        made |= {"rewards": asdict(weights), **asdict(schedule)}
        return Vectors(
            directions, Metadata(model=recipe.model, preprocessing=recipe.preprocessing, made=made)
        )

    def try_out(self, runner: Runner, kind: str) -> dict[str, Figures]:
        settings: dict[str, Any] = {PLAIN: False} if kind == "paper" else {}
        settings |= {f"{kind} {k} {v}": {"lambda_k": k, "lambda_v": v} for k, v in CANDIDATES[kind]}
        chair = score(
            self.chair,
            runner.ask(self.chair, settings, Protocol(max_tokens=self.recipe.max_tokens)),
        )
        accuracy = dict.fromkeys(
            settings, 100.0
        )  # With one class, nothing absent can be asked about.
        if self.pope.questions:
            pope = score(self.pope, runner.ask(self.pope, settings, Protocol(max_tokens=4)))
            accuracy = {name: pope[name]["accuracy"].value or 0.0 for name in settings}
        return {
            name: {metric: round(figure.value or 0.0, 2) for metric, figure in chair[name].items()}
            | {"POPE accuracy": round(accuracy[name], 2)}
            for name in settings
        }
