"""`vllm-pti eval`."""

from pathlib import Path
from typing import Any

import click

from vllm_pti.cli.eval_run import by_name, named_setting, run, run_options
from vllm_pti.cli.options import (
    FILE,
    FOLDER,
    coco_option,
    load_labelled,
    synonyms_option,
)
from vllm_pti.errors import parse

images_option = click.option(
    "--images", type=FOLDER, help="The benchmark's images, if they are not below --data."
)


@click.group("eval", context_settings={"show_default": True})
def evaluate() -> None:
    """Measure invented objects on a server, plain and steered."""


@evaluate.command()
@coco_option(required=True)
@synonyms_option
@click.option("--prompt", "prompts", multiple=True, help="In place of the paper's. Repeatable.")
@run_options
def chair(coco: Path, synonyms: Path | None, prompts: tuple[str, ...], **options: Any) -> None:
    """False objects in descriptions of a COCO-format folder's images."""
    from vllm_pti.contrasts import PROMPT
    from vllm_pti.evaluation.chair import Chair

    dataset, words = load_labelled(coco, synonyms)
    run(Chair(dataset.samples, words, list(dict.fromkeys(prompts)) or [PROMPT]), **options)


@evaluate.command()
@coco_option(required=True)
@synonyms_option
@click.option("--swapped", is_flag=True, help="Check captions with one object swapped instead.")
@click.option(
    "--check",
    "checks",
    type=named_setting,
    multiple=True,
    metavar="[NAME=]JSON",
    help="Options for a check, in place of the calibrated method and llcc. Repeat it for more.",
)
@run_options
def detect(
    coco: Path, synonyms: Path | None, swapped: bool, checks: list[Any], **options: Any
) -> None:
    """How well checks find the false objects in the model's descriptions."""
    from vllm_pti.contrasts import PROMPT
    from vllm_pti.evaluation.detection import CHECKS, Detection, Swapped
    from vllm_pti.sadt.options import Check

    for _, value in checks:
        parse(Check, value, "--check")
    dataset, words = load_labelled(coco, synonyms)
    benchmark = Swapped(dataset, words) if swapped else Detection(dataset.samples, words, [PROMPT])
    benchmark.checks = by_name(checks) or CHECKS
    run(benchmark, **options)


@evaluate.command()
@click.option("--data", type=FOLDER, help="The folder of POPE's own question files.")
@images_option
@coco_option(required=False)
@synonyms_option
@run_options
def pope(
    data: Path | None, images: Path | None, coco: Path | None, synonyms: Path | None, **options: Any
) -> None:
    """Yes-or-no questions about objects: POPE's own, or built from --coco."""
    from vllm_pti.evaluation.pope import Pope
    from vllm_pti.files import Folder

    if data and not coco:
        run(Pope.read(data, Folder(images or data)), **options)
    elif coco and not data:
        dataset, words = load_labelled(coco, synonyms)
        run(Pope.build(dataset, dataset.samples, words), **options)
    else:
        raise click.UsageError("Give either --data or --coco.")


@evaluate.command()
@click.option("--data", type=FOLDER, required=True, help="AMBER's `data` folder.")
@images_option
@click.option("--task", type=click.Choice(["generative", "discriminative"]), default="generative")
@run_options
def amber(data: Path, images: Path | None, task: str, **options: Any) -> None:
    """AMBER's descriptions, or its yes-or-no questions."""
    from vllm_pti.evaluation.amber import AmberDiscriminative, AmberGenerative
    from vllm_pti.files import Folder

    kind = AmberGenerative if task == "generative" else AmberDiscriminative
    run(kind(data, Folder(images or data)), **options)


@evaluate.command()
@click.option("--data", type=FOLDER, required=True, help="The folder of MME's four task files.")
@images_option
@run_options
def mme(data: Path, images: Path | None, **options: Any) -> None:
    """MME's existence, count, position and colour tasks."""
    from vllm_pti.evaluation.mme import Mme
    from vllm_pti.files import Folder

    run(Mme(data, Folder(images or data)), **options)


@evaluate.command()
@click.option("--data", type=FOLDER, required=True, help="The folder of response_template.json.")
@images_option
@click.option("--judge-url", required=True, help="An OpenAI-compatible server.")
@click.option("--judge-model", required=True)
@click.option("--judge-api-key", envvar="JUDGE_API_KEY", show_envvar=True)
@click.option("--judge-template", type=FILE, help="A prompt with four {}, such as MMHal's own.")
@run_options
def mmhal(data: Path, images: Path | None, judge_template: Path | None, **options: Any) -> None:
    """MMHal-Bench's open questions, rated by a judge."""
    from vllm_pti.evaluation.mmhal import TEMPLATE, MMHal
    from vllm_pti.files import Folder, read_text

    judge = {name: options.pop(f"judge_{name}") for name in ("url", "model", "api_key")}
    template = read_text(judge_template) if judge_template else TEMPLATE
    run(MMHal(data / "response_template.json", Folder(images or data), template), judge, **options)
