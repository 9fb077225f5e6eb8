"""results.json: every round's sample, and the ratios between the two servers."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ValidationError, computed_field
from scipy.stats import t

from vllm_pti.bench.load import Sample
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.scores import Estimate
from vllm_pti.files import write_atomically

STOCK, PLUGIN = "stock", "vllm-pti"


class Setup(BaseModel):
    model: str
    flags: list[str]
    vectors: list[str]
    images: str | None
    vllm: str
    device: str


class Comparison(BaseModel):
    stock: float
    plugin: float
    ratio: Estimate | None

    @classmethod
    def of(cls, stock: list[float], plugin: list[float]) -> Comparison:
        """The geometric mean of the rounds' ratios, with Student's 95% interval."""
        ratio = None
        if min(*stock, *plugin) > 0:
            logs = np.log(np.divide(plugin, stock))
            ratio = Estimate(value=np.exp(logs.mean()), low=None, high=None)
            if len(logs) > 1:
                reach = t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / np.sqrt(len(logs))
                ratio.low, ratio.high = np.exp([logs.mean() - reach, logs.mean() + reach]).tolist()
        return cls(stock=float(np.mean(stock)), plugin=float(np.mean(plugin)), ratio=ratio)


class Results(BaseModel):
    format_version: Literal[1] = 1
    setup: Setup
    samples: dict[str, dict[str, list[Sample]]] = {}  # By workload, server and round.

    @classmethod
    def open(cls, folder: Path, setup: Setup) -> Results:
        if not (path := folder / "results.json").exists():
            return cls(setup=setup)
        try:
            results = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise PTIError(f"{path} is not from this `bench`. Choose another folder.") from None
        if changed := [name for name, value in setup if getattr(results.setup, name) != value]:
            raise PTIError(f"{path} was measured with other {changed}. Choose another folder.")
        return results

    def save(self, folder: Path) -> None:
        write_atomically(folder / "results.json", self.model_dump_json(indent=1).encode())

    def of(self, workload: str, server: str) -> list[Sample]:
        return self.samples.setdefault(workload, {}).setdefault(server, [])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def comparisons(self) -> dict[str, dict[str, Comparison]]:
        """By workload and figure, over the rounds in which both servers have it."""
        rows: dict[str, dict[str, Comparison]] = {}
        for name in self.samples:
            rounds = list(zip(self.of(name, STOCK), self.of(name, PLUGIN), strict=False))
            for figure in Sample.model_fields:
                pairs = [[getattr(sample, figure) for sample in both] for both in rounds]
                if pairs := [pair for pair in pairs if None not in pair]:
                    columns = map(list, zip(*pairs, strict=True))
                    rows.setdefault(name, {})[figure] = Comparison.of(*columns)
        return rows
