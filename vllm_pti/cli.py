"""The `vllm-pti` command. Each subcommand imports what it needs, so that `--help` is instant."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from vllm_pti.strengths import Strengths
    from vllm_pti.vectors import Vectors

INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


class Group(click.Group):
    def invoke(self, context: click.Context) -> Any:
        from vllm_pti.errors import PTIError

        try:
            return super().invoke(context)
        except PTIError as error:
            raise click.ClickException(str(error)) from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("expected a JSON object")
    return value


def writable(context: click.Context, option: click.Parameter, path: Path) -> Path:
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is not a folder that can be written to")
    return path


def strengths(
    context: click.Context, option: click.Parameter, pair: tuple[float, float] | None
) -> "Strengths | None":
    from vllm_pti.strengths import MAX_STRENGTH, Strengths

    if pair and not all(abs(value) <= MAX_STRENGTH for value in pair):
        raise click.BadParameter(f"a strength must lie within ±{MAX_STRENGTH:g}")
    return Strengths.both(*pair) if pair else None


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--recommend",
        type=(float, float),
        callback=strengths,
        metavar="LAMBDA_K LAMBDA_V",
        help='The strengths that "pti": true will use.',
    )(command)
    return click.option(
        "-o",
        "--output",
        type=click.Path(dir_okay=False, path_type=Path),
        callback=writable,
        required=True,
        help="The vectors file to write.",
    )(command)


def write(vectors: "Vectors", output: Path, recommend: "Strengths | None") -> None:
    vectors.metadata.recommended = recommend or vectors.metadata.recommended
    vectors.save(output)
    click.echo(f"Wrote {output}.")
    if not vectors.metadata.recommended:
        click.echo("It recommends no strengths (see --recommend), so requests must give their own.")


@click.group(cls=Group)
@click.version_option(package_name="vllm-pti")
def main() -> None:
    """Steer vision-language models on vLLM away from objects that are not in the picture."""


@main.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--vectors",
    multiple=True,
    metavar="[NAME=]FILE",
    help="A vectors file to load. Repeat it for more; the first replaces the default.",
)
@click.option("--pti-default", is_flag=True, help='Steer unless a request says "pti": false.')
@click.argument("vllm_args", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL] [VLLM FLAGS]")
def serve(vectors: tuple[str, ...], pti_default: bool, vllm_args: tuple[str, ...]) -> None:
    """Run vLLM's OpenAI-compatible server, with steering.

    It takes every flag of `vllm serve`. MODEL defaults to SmolVLM-500M-Instruct.
    """
    from vllm_pti.launch import launch

    launch(list(vllm_args), list(vectors), pti_default)


@main.command(context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "--coco",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="A COCO-format folder, or one annotation file in it.",
)
@output_options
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
@click.option(
    "--mm-processor-kwargs",
    type=json_object,
    default="{}",
    metavar="JSON",
    help="Image preprocessing, as you give it to vLLM.",
)
@click.option(
    "--dtype", type=click.Choice(["auto", "bfloat16", "float16", "float32"]), default="auto"
)
@click.option("--seed", default=0, help="Chooses the images and the random masks.")
def extract(
    model: str,
    coco: Path,
    output: Path,
    recommend: "Strengths | None",
    pairs: int,
    aggregate: str,
    random_mask: float | None,
    mm_processor_kwargs: dict[str, Any],
    dtype: str,
    seed: int,
) -> None:
    """Extract the paper's image and text directions for MODEL."""
    from vllm_pti.coco import load_coco

    dataset = load_coco(coco)

    from vllm_pti.extract import extract

    vectors = extract(
        model,
        dataset,
        pairs=pairs,
        with_component=aggregate != "mean",
        mask_ratio=random_mask,
        preprocessing=mm_processor_kwargs,
        dtype=dtype,
        seed=seed,
    )
    write(vectors, output, recommend)
    if not vectors.metadata.made["text_pairs"]:
        click.echo("No caption names an object, so the file steers image rows only.")


@main.command("import")
@click.argument("image", type=INPUT_FILE)
@click.argument("text", type=INPUT_FILE)
@click.option("--model", required=True, help="The model that the directions were made for.")
@output_options
def import_(
    image: Path, text: Path, model: str, output: Path, recommend: "Strengths | None"
) -> None:
    """Convert the PTI authors' IMAGE and TEXT .pt files, without running their pickles."""
    from vllm_pti.released import convert

    write(convert(image, text, model), output, recommend)


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
def inspect(file: Path) -> None:
    """Check a vectors file, and print what it says about itself as JSON."""
    from vllm_pti.vectors import Vectors

    click.echo(json.dumps(Vectors.load(file).describe(), indent=2))
