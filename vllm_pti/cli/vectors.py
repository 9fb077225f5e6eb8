"""The commands that make and read vectors files."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vllm_pti.cli.options import (
    FILE,
    coco_option,
    load_data,
    load_labelled,
    model_options,
    output_option,
    synonyms_option,
    unwind_on_signals,
)

if TYPE_CHECKING:
    from vllm_pti.strengths import Strengths
    from vllm_pti.vectors import Vectors


def strengths(
    context: click.Context, option: click.Parameter, pair: tuple[float, float] | None
) -> Strengths | None:
    from vllm_pti.strengths import MAX_STRENGTH, Strengths

    if pair and not all(abs(value) <= MAX_STRENGTH for value in pair):
        raise click.BadParameter(f"a strength must lie within ±{MAX_STRENGTH:g}")
    return Strengths.both(*pair) if pair else None


recommend_option = click.option(
    "--recommend",
    type=(float, float),
    callback=strengths,
    metavar="LAMBDA_K LAMBDA_V",
    help='The strengths that "pti": true will use.',
)


def write(vectors: Vectors, output: Path, recommend: Strengths | None) -> None:
    vectors.metadata.recommended = recommend or vectors.metadata.recommended
    vectors.save(output)
    click.echo(f"Wrote {output}.")
    if not vectors.metadata.recommended:
        click.echo("It recommends no strengths (see --recommend), so requests must give their own.")


@click.command(context_settings={"show_default": True})
@click.argument("model")
@coco_option(required=True)
@synonyms_option
@output_option
@recommend_option
@click.option("--pairs", type=click.IntRange(1), default=100, help="Pairs for each modality.")
@click.option(
    "--aggregate",
    type=click.Choice(["mean+component", "mean"]),
    default="mean+component",
    help="The authors' mean plus first principal component, or the mean alone.",
)
@click.option(
    "--random-mask",
    type=click.FloatRange(0, 1, min_open=True),
    metavar="RATIO",
    help="Contrast each image with a copy that has this share of its patches blacked out, "
    "instead of its objects with its background.",
)
@model_options
def extract(
    model: str,
    coco: Path,
    synonyms: Path | None,
    output: Path,
    recommend: Strengths | None,
    pairs: int,
    aggregate: str,
    random_mask: float | None,
    preprocessing: dict[str, Any],
    dtype: str,
    seed: int,
) -> None:
    """Extract the paper's image and text directions for MODEL."""
    dataset, words = load_data(coco, synonyms)

    from vllm_pti.extract import extract
    from vllm_pti.local_model import LocalModel

    vectors = extract(
        lambda: LocalModel(model, preprocessing, dtype),
        dataset,
        words,
        pairs=pairs,
        with_component=aggregate != "mean",
        mask_ratio=random_mask,
        seed=seed,
    )
    write(vectors, output, recommend)
    if not vectors.metadata.made["text_pairs"]:
        click.echo("No caption names an object, so the file steers image rows only.")


@click.command(context_settings={"show_default": True})
@click.argument("model")
@coco_option(required=True)
@synonyms_option
@output_option
@click.option("--passes", type=click.IntRange(1), default=2, help="Over the fitting answers.")
@click.option("--max-tokens", type=click.IntRange(1), default=512, help="For each answer.")
@model_options
@click.argument("vllm_flags", nargs=-1, metavar="[-- VLLM FLAGS]")
def calibrate(
    coco: Path, synonyms: Path | None, output: Path, vllm_flags: tuple[str, ...], **recipe: Any
) -> None:
    """Fit directions and a detector to MODEL, and check them on images held back.

    Progress is kept beside the output, in a folder with the suffix .work, and a second run resumes.
    """
    # Captions leave most objects out, and a fit would learn those as false.
    dataset, words = load_labelled(coco, synonyms, captions_suffice=False)

    from vllm_pti.calibration.calibrate import Calibration, Recipe

    unwind_on_signals()
    work = output.with_name(f"{output.name}.work")
    vectors = Calibration(Recipe(**recipe), dataset, words, work, list(vllm_flags)).run()
    vectors.save(output)
    measured = vectors.metadata.measured
    for name, row in measured["settings"].items():
        shown = ("CHAIRs", "CHAIRi", "recall", "words", "repeated 4-grams", "POPE accuracy")
        figures = ", ".join(f"{metric} {row[metric]:.1f}" for metric in shown if metric in row)
        click.echo("; ".join([f"{name}: {figures}", *row.get("objections", [])]))
    if detector := vectors.metadata.detector:
        for kind, row in detector.measured.items():
            click.echo(f"detector, {kind}: {', '.join(f'{k} {v}' for k, v in row.items())}")
    else:
        click.echo("The answers name too few true and false objects to fit a detector.")
    if measured["chosen"]:
        click.echo(f"Wrote {output}, which recommends: {measured['chosen']}.")
    else:
        click.echo(f"Nothing beat the plain model within the guards. {output} recommends nothing.")


@click.command("import")
@click.argument("image", type=FILE)
@click.argument("text", type=FILE)
@click.option("--model", required=True, help="The model that the directions were made for.")
@output_option
@recommend_option
def import_(image: Path, text: Path, model: str, output: Path, recommend: Strengths | None) -> None:
    """Convert the PTI authors' IMAGE and TEXT .pt files, without running their pickles."""
    from vllm_pti.released import convert

    write(convert(image, text, model), output, recommend)


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
def inspect(file: Path) -> None:
    """Check a vectors file, and print what it says about itself as JSON."""
    from vllm_pti.vectors import Vectors

    click.echo(json.dumps(Vectors.load(file).describe(), indent=2))
