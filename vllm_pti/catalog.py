"""The vectors files that an engine has loaded, by name."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from vllm_pti.detector import Detector
from vllm_pti.errors import PTIError
from vllm_pti.options import Options
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Vectors, model_name

DEFAULT = "default"


class Steering(BaseModel):
    """Options, resolved against a catalog."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    vectors: str
    strengths: Strengths

    @property
    def steers(self) -> bool:
        return any(self.strengths.values())


@dataclass(frozen=True)
class Catalog:
    files: dict[str, Vectors]  # The default comes first.
    foreign: list[str]  # Names of the files that were made for another model.

    @property
    def default(self) -> str:
        return next(iter(self.files))

    @property
    def detector(self) -> Detector | None:
        """The first that was calibrated for this model. It serves under any steering."""
        own = (file for name, file in self.files.items() if name not in self.foreign)
        return next(filter(None, (file.metadata.detector for file in own)), None)

    @classmethod
    def load(cls, specs: Iterable[str], model: str, shape: tuple[int, ...]) -> Catalog:
        """Loads each `[NAME=]FILE`, and the shipped files for `model` that they do not replace."""
        paths: dict[str, Path] = {}
        named = set()
        for spec in specs:
            if match := re.fullmatch(r"([\w.-]+)=(.+)", spec):
                name, path = match[1], Path(match[2])
                named.add(name)
            else:
                name, path = Path(spec).stem if paths else DEFAULT, Path(spec)
            if name in paths:
                raise PTIError(f"Two vectors files are named {name!r}. Give each a NAME=FILE.")
            paths[name] = path.expanduser()
        replaced = {DEFAULT, *paths} if paths else set()
        paths |= {name: path for name, path in shipped(model).items() if name not in replaced}
        if not paths:
            raise PTIError(
                f"No steering vectors ship for {model}. Make them with `vllm-pti extract {model} "
                "--coco DIR -o FILE`, and load them with `--vectors FILE`."
            )

        loaded, foreign = {}, []
        for name, path in paths.items():
            vectors = loaded[name] = Vectors.load(path)
            if vectors.shape != shape:
                raise PTIError(
                    f"Vectors file {path} has shape {list(vectors.shape)}, but {model} has "
                    f"{list(shape)} [layers, kv_heads, head_dim]."
                )
            if model_name(vectors.metadata.model) != model_name(model):
                if name not in named:
                    raise PTIError(
                        f"Vectors file {path} was made for {vectors.metadata.model}, not {model}. "
                        f"To use it all the same, give it a name: `--vectors NAME={path}`."
                    )
                foreign.append(name)
        return cls(loaded, foreign)

    def get(self, name: str) -> Vectors:
        if name not in self.files:
            raise PTIError(
                f"pti.vectors: no such vectors are loaded; choose from {', '.join(self.files)}",
                "pti.vectors",
            )
        return self.files[name]

    def resolve(self, options: Options) -> Steering:
        name = self.default if options.vectors is None else options.vectors
        vectors = self.get(name)
        strengths = options.strengths(vectors.metadata.recommended)
        if strengths is None:
            tried = vectors.metadata.measured
            why = "since none beat the plain model safely" if tried else "since none were measured"
            raise PTIError(
                f"pti: the vectors {name!r} recommend no strengths, {why}; give your own",
                "pti",
            )
        # A direction that is all zeros steers nothing, and the response should say so.
        pairs = zip(strengths, vectors.directions, strict=True)
        idle = {field: 0.0 for (field, _), direction in pairs if not direction.any()}
        return Steering(vectors=name, strengths=strengths.model_copy(update=idle))


def shipped(model: str) -> dict[str, Path]:
    stem = files("vllm_pti.steering_vectors") / model_name(model)
    paths = {DEFAULT: Path(f"{stem}.safetensors"), "paper": Path(f"{stem}.paper.safetensors")}
    return {name: path for name, path in paths.items() if path.exists()}
