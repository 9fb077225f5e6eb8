"""Options that several commands share."""

import json
import os
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from vllm_pti.coco import Dataset
    from vllm_pti.words import ObjectWords

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def stack(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Several decorators as one."""
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return value


def writable(context: click.Context, option: click.Parameter, path: Path) -> Path:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is not a folder that can be written to")
    return path


def unwind_on_signals() -> None:
    """So that a command that is ended leaves no server behind."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)


def load_data(coco: Path, synonyms: Path | None) -> tuple[Dataset, ObjectWords]:
    from vllm_pti.coco import load_coco
    from vllm_pti.words import ObjectWords

    dataset = load_coco(coco)
    return dataset, ObjectWords(dataset.categories, synonyms)


def load_labelled(
    coco: Path, synonyms: Path | None, captions_suffice: bool = True
) -> tuple[Dataset, ObjectWords]:
    """An image with no label may only be waiting for its labels."""
    dataset, words = load_data(coco, synonyms)
    samples = [s for s in dataset.samples if s.annotations or (captions_suffice and s.captions)]
    if left_out := len(dataset.samples) - len(samples):
        click.echo(f"Images left out for having no annotation: {left_out}.", err=True)
    return replace(dataset, samples=samples), words


coco_option = partial(
    click.option,
    "--coco",
    type=click.Path(exists=True, path_type=Path),
    help="A COCO-format folder, or one annotation file in it.",
)
synonyms_option = click.option(
    "--synonyms",
    type=FILE,
    help="A line for each class: its name, then its other words, with commas between. "
    "Defaults to CHAIR's list, for the classes that are COCO's.",
)
output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=writable,
    required=True,
    help="The vectors file to write.",
)
model_options = stack(
    click.option(
        "--mm-processor-kwargs",
        "preprocessing",
        type=json_object,
        default="{}",
        metavar="JSON",
        help="Image preprocessing, as you give it to vLLM.",
    ),
    click.option(
        "--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), default="auto"
    ),
    click.option("--seed", default=0, help="For every random choice."),
)
