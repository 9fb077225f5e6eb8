"""A run's results: a terminal table, results.json and a self-contained report.html."""

import base64
import io
from collections import defaultdict
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import Any

from jinja2 import Environment
from pydantic import BaseModel
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from vllm_pti.evaluation.benchmark import Answer, Benchmark, Question
from vllm_pti.evaluation.endpoint import Identity
from vllm_pti.evaluation.runner import FORMAT_VERSION, Answers, Protocol
from vllm_pti.evaluation.scores import Estimate, Score
from vllm_pti.files import write_atomically
from vllm_pti.images import read_image

SHOWN_IMAGES = 200
THUMBNAIL = 240


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    benchmark: str
    server: Identity
    protocol: Protocol
    settings: dict[str, Any]
    sadt: dict[str, Any] = {}  # The repair of each setting that has one, or else each check.
    images: int
    questions: int
    scores: dict[str, dict[str, Score]]

    @property
    def metrics(self) -> list[str]:
        return list(next(iter(self.scores.values())))


def figure(value: float | None, sign: str = "") -> str:
    return "n/a" if value is None else f"{value:{sign}.{2 if abs(value) < 10 else 1}f}"


def interval(estimate: Estimate, sign: str = "") -> str:
    return f"[{figure(estimate.low, sign)}, {figure(estimate.high, sign)}]"


def cell(score: Score) -> str:
    if not score.change:
        return f"{figure(score.value)} {interval(score)}"
    return f"{figure(score.value)} {interval(score.change, '+')} {score.verdict or ''}".strip()


def print_table(results: Results) -> None:
    title = f"{results.benchmark}: {results.server.model}, {results.images} images"
    caption = "95% intervals: of the value for plain, and of the change from plain for the rest"
    settings, console = list(results.scores), Console()
    # Wide grids wrap into several tables, each beside the plain model.
    for start in range(1, max(2, len(settings)), step := max(1, (console.width - 48) // 30)):
        shown = [settings[0], *settings[start : start + step]]
        table = Table("", *map(escape, shown), title=Text(title), caption=caption)
        for metric in results.metrics:
            table.add_row(Text(metric), *(Text(cell(results.scores[s][metric])) for s in shown))
        console.print(table)


def plot(results: Results, metric: str) -> list[dict[str, Any]]:
    """Each setting's value and interval, as shares of an axis that starts at zero."""
    scores = {setting: scores[metric] for setting, scores in results.scores.items()}
    end = max(max(score.high or 0, score.value or 0) for score in scores.values()) or 1
    return [
        {"setting": setting, "score": score}
        | {name: 100 * (getattr(score, name) or 0) / end for name in ("value", "low", "high")}
        for setting, score in scores.items()
    ]


def pieces(benchmark: Benchmark, question: Question, answer: Answer) -> list[str]:
    """The answer, cut so that every second piece is wrong."""
    cuts = [0, *(cut for span in benchmark.faults(question, answer) for cut in span), None]
    return [answer.text[start:end] for start, end in pairwise(cuts)]


def thumbnail(path: Path) -> str:
    image, jpeg = read_image(path), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(jpeg, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def write_report(folder: Path, results: Results, benchmark: Benchmark, answers: Answers) -> None:
    write_atomically(folder / "results.json", results.model_dump_json(indent=2).encode())
    by_image = defaultdict(list)
    for question, *row in zip(benchmark.questions, *answers.values(), strict=True):
        by_image[question.image].append((question, row))
    template = files("vllm_pti.evaluation").joinpath("report.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True).from_string(template)
    helpers = {helper.__name__: helper for helper in (cell, figure, pieces, plot, thumbnail)}
    shown = list(by_image.items())[:SHOWN_IMAGES]
    html = page.render(results=results, benchmark=benchmark, shown=shown, **helpers)
    write_atomically(folder / "report.html", html.encode(errors="replace"))
