"""The stages of a calibration. Each keeps its result in a work folder, and is not done twice."""

import hashlib
import json
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_pti.attention import GROUPED
from vllm_pti.calibration.choice import Candidate, best, objections
from vllm_pti.calibration.examples import Text, captions, read_examples
from vllm_pti.calibration.fit import fit, search_strengths
from vllm_pti.calibration.forcing import Forcing
from vllm_pti.calibration.lessons import Lesson, add_system_prompts, describe, quiz
from vllm_pti.calibration.loss import Weights
from vllm_pti.calibration.regression import regress
from vllm_pti.calibration.server import answering
from vllm_pti.calibration.split import hold_back
from vllm_pti.calibration.trial import Trial
from vllm_pti.calibration.views import crops, whole
from vllm_pti.coco import Dataset, Sample
from vllm_pti.detector import Detector
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.journal import digest
from vllm_pti.evaluation.pope import Pope
from vllm_pti.evaluation.runner import PLAIN, Runner
from vllm_pti.extract import extract
from vllm_pti.files import write_atomically
from vllm_pti.local_model import LocalModel
from vllm_pti.memory import keep_freed_memory
from vllm_pti.precision import chosen_dtype
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors
from vllm_pti.words import ObjectWords

PAIRS = 50
SEARCH_LESSONS = 20
CHECKS = 16  # At once. With more, an image leaves the encoder's cache before its questions come.
# A fit is made for λ = 1. The others are tried, in this order, until one passes the guards.
FITTED_STRENGTHS = (1.0, 0.75, 0.5)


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
        self.dataset = dataset
        self.held, fitting = hold_back(dataset.samples, recipe.seed)
        self.fitting = Dataset(fitting, dataset.categories)
        self.trial = Trial(dataset, self.held, words, recipe.max_tokens)

        # This reads every image and mask, so a broken one is named before any long work.
        data = digest([*map(self.fingerprint, self.held + fitting), words.categories])
        path, plan = work / "plan.json", json.dumps(asdict(recipe) | {"data": data}, indent=2)
        if path.exists() and path.read_bytes() != plan.encode():
            raise PTIError(f"{work} is from other data or options. Remove it, or change -o.")
        work.mkdir(exist_ok=True)
        write_atomically(path, plan.encode())

    def fingerprint(self, sample: Sample) -> list[str]:
        pixels = hashlib.sha256(sample.image().tobytes() + sample.mask().tobytes())
        return [pixels.hexdigest(), *sorted(self.words.present(sample))]

    def file(self, kind: str) -> Path:
        return self.work / f"{kind}.safetensors"

    def run(self) -> Vectors:
        """The best directions. They recommend no strengths if none passed the guards."""
        keep_freed_memory()
        if not self.file("paper").exists():
            seed = self.recipe.seed
            paper = extract(self.load_model, self.fitting, self.words, pairs=PAIRS, seed=seed)
            paper.save(self.file("paper"))
        if not self.file("fitted").exists():
            self.fit(self.gather_lessons())
        vectors = self.choose()
        vectors.metadata.detector = self.fit_detector(vectors)
        return vectors

    def load_model(self) -> LocalModel:
        return LocalModel(self.recipe.model, self.recipe.preprocessing, self.recipe.dtype)

    def gather_lessons(self) -> list[Lesson]:
        samples, words, rng = self.fitting.samples, self.words, random.Random(self.recipe.seed)
        wholes = [whole(sample, words) for sample in samples]
        cropped = crops(samples, words, self.work / "crops", rng)
        with self.server("lessons", ["paper"]) as runner:
            lessons = describe(runner, wholes, cropped, self.recipe.max_tokens, rng)
        lessons += quiz(wholes, Pope.build(self.fitting, samples, words).questions, rng)
        return add_system_prompts(lessons, rng)

    def fit(self, lessons: list[Lesson]) -> None:
        recipe, rng = self.recipe, random.Random(self.recipe.seed)
        order = [one for _ in range(recipe.passes) for one in rng.sample(lessons, len(lessons))]
        local, paper = self.load_model(), Vectors.load(self.file("paper"))
        if local.model.device.type == "cpu":
            local.model.set_attn_implementation({"text_config": GROUPED})
        forcing = Forcing(local, self.words, Weights())
        directions = fit(forcing, order, paper.shape, self.work / "fit.pt")

        strengths = search_strengths(forcing, order[-SEARCH_LESSONS:], paper)
        paper.metadata.recommended = strengths
        paper.save(self.file("paper"))
        made = {"by": "calibrate", "images": len(self.fitting.samples), "lessons": len(lessons)}
        made |= {"passes": recipe.passes, "seed": recipe.seed, "weights": asdict(forcing.weights)}
        metadata = Metadata(model=recipe.model, preprocessing=recipe.preprocessing, made=made)
        Vectors(directions, metadata).save(self.file("fitted"))

    def choose(self) -> Vectors:
        files = {kind: Vectors.load(self.file(kind)) for kind in ("fitted", "paper")}
        paper = files["paper"].metadata.recommended
        assert paper
        first, *weaker = (Candidate("fitted", Strengths.both(x, x)) for x in FITTED_STRENGTHS)
        tried = [Candidate("paper", paper), first]
        with self.server("trials", list(files)) as runner:
            trials = self.trial.run(runner, {PLAIN: False} | {c.name: c.pti for c in tried})
            plain = trials.pop(PLAIN)
            while weaker and objections(trials[tried[-1].name], plain):
                tried.append(candidate := weaker.pop(0))
                trials |= self.trial.run(runner, {candidate.name: candidate.pti})

        winner = best(trials, plain)
        kind, recommended = next((c for c in tried if c.name == winner), ("fitted", None))
        vectors = files[kind]
        rows = {name: {**row, "objections": objections(row, plain)} for name, row in trials.items()}
        vectors.metadata.recommended = recommended
        vectors.metadata.measured = {
            "held_back_images": len(self.held),
            "max_tokens": self.recipe.max_tokens,
            "chosen": winner,
            "settings": {PLAIN: plain, **rows},
        }
        return vectors

    def fit_detector(self, vectors: Vectors) -> Detector | None:
        """On the answers that the other stages left, and on captions made false."""
        texts = [
            Text(lesson.view, lesson.prompt, lesson.answer, PLAIN)
            for lesson in self.gather_lessons()
        ]
        kind = "fitted" if vectors.metadata.made["by"] == "calibrate" else "paper"
        settings: dict[str, Any] = {PLAIN: False}
        if strengths := vectors.metadata.recommended:
            # On the images of its own fit, steering would give the false objects away.
            settings["steered"] = Candidate(kind, strengths).pti
        views = {sample.path: whole(sample, self.words) for sample in self.held}
        with self.server("trials", [kind]) as runner:
            texts += (
                Text(views[question.image], question.text, answer.text, name, pti)
                for name, pti in settings.items()
                for question, answer in self.trial.descriptions(runner, pti)
            )
        texts += captions(self.dataset, self.words)
        with self.server("detector", [kind]) as runner:
            runner.concurrency = CHECKS
            examples = read_examples(runner, texts, self.words, vectors.shape[0])
        if detector := regress(examples):
            detector.words = frozenset(word for word, name in self.words.categories.items() if name)
        return detector

    def server(self, stage: str, kinds: Sequence[str]) -> AbstractContextManager[Runner]:
        files = {kind: self.file(kind) for kind in kinds}
        return answering(self.work / stage, files, chosen_dtype(self.recipe.dtype), self.flags)
