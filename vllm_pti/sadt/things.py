"""Tells the nouns that name a thing one could point at from those that do not."""

import tomllib
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from threading import Lock

import torch
from transformers import AutoModel, AutoTokenizer

from vllm_pti.errors import PTIError

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NOUNS = tomllib.loads(files("vllm_pti.sadt").joinpath("nouns.toml").read_text("utf-8"))
MAX_NOUNS = 1000
RIDGE = 3.0
THRESHOLD = -0.1  # Below the midpoint, since a thing that is missed goes unchecked.


class Things:
    """A linear rule over word embeddings, fitted to the examples in nouns.toml."""

    def __init__(self, encoder: str) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(encoder)
            self.model = AutoModel.from_pretrained(encoder, dtype=torch.float32, use_kernels=False)
        except OSError as error:
            raise PTIError(
                f"sadt: the word finder needs {encoder}, which did not load; "
                "download it on the server, or list the `objects` to check",
                "sadt.objects",
            ) from error
        self.lock = Lock()  # A tokenizer that pads cannot be shared between threads.
        concrete, abstract = NOUNS["things"].split(), NOUNS["abstract"].split()
        self.examples = dict.fromkeys(abstract + NOUNS["skipped"].split(), False)
        self.examples |= dict.fromkeys(concrete, True)
        points = self.embed(concrete + abstract)
        self.centre = points.mean(0)
        points, signs = (
            points - self.centre,
            torch.tensor([1.0] * len(concrete) + [-1.0] * len(abstract)),
        )
        gram = points.T @ points + RIDGE * torch.eye(points.shape[1])
        self.weights = torch.linalg.solve(gram, points.T @ signs)

    @torch.inference_mode()
    def embed(self, nouns: list[str]) -> torch.Tensor:
        inputs = self.tokenizer(
            nouns, padding=True, truncation=True, max_length=8, return_tensors="pt"
        )
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    def among(self, nouns: Collection[str]) -> set[str]:
        if len(nouns) > MAX_NOUNS:
            raise PTIError(f"sadt: the text has over {MAX_NOUNS} different nouns; split it", "text")
        found = {noun for noun in nouns if self.examples.get(noun)}
        if new := [noun for noun in nouns if noun not in self.examples]:
            with self.lock:
                scores = (self.embed(new) - self.centre) @ self.weights
            found.update(noun for noun, score in zip(new, scores, strict=True) if score > THRESHOLD)
        return found


@cache
def things() -> Things:
    return Things(ENCODER)
