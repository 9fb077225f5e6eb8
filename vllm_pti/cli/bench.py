"""`vllm-pti bench`."""

from pathlib import Path

import click

from vllm_pti.bench.workloads import FULL, SUITE
from vllm_pti.cli.options import FOLDER, unwind_on_signals


@click.command(context_settings={"show_default": True})
@click.argument("model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="The folder for results.json and plot.png. A run resumes from what it holds.",
)
@click.option("--vectors", multiple=True, metavar="[NAME=]FILE", help="As for `serve`.")
@click.option("--images", type=FOLDER, help="Photographs to ask about, in place of fractals.")
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option(
    "--together/--apart",
    default=None,
    help="Keep both servers up, or start each anew for each round.  [default: together on a CPU]",
)
@click.option(
    "--only",
    type=click.Choice(list(SUITE)),
    multiple=True,
    metavar="NAME",
    help=f"A workload to run. Repeat it for more. They are: {'; '.join(SUITE)}.",
)
@click.argument("flags", nargs=-1, metavar="[-- VLLM FLAGS FOR BOTH SERVERS]")
def bench(
    model: str,
    output: Path,
    vectors: tuple[str, ...],
    images: Path | None,
    rounds: int,
    together: bool | None,
    only: tuple[str, ...],
    flags: tuple[str, ...],
) -> None:
    """Time this server against stock vLLM, with the same flags, in alternating rounds."""
    from vllm_pti.launch import read_flags

    if model.startswith("-"):
        raise click.UsageError("Name the MODEL before vLLM's flags.")
    _, args = read_flags([model, *flags])

    from vllm import EngineArgs, __version__
    from vllm.platforms import current_platform

    from vllm_pti.bench.chats import Chats, find_photos
    from vllm_pti.bench.report import plot, print_tables
    from vllm_pti.bench.results import Results, Setup
    from vllm_pti.bench.rounds import Rounds
    from vllm_pti.engine.startup import load_catalog
    from vllm_pti.precision import chosen_dtype
    from vllm_pti.settings import Settings

    config = EngineArgs.from_cli_args(args).create_model_config()
    names = set(only or SUITE)
    if any(SUITE[name].engine == FULL for name in names):
        names.add("eager")  # It shows how small that cache must be.
    if not load_catalog(Settings(vectors=list(vectors)), config).detector:
        click.echo("No vectors file has a detector, so no check is timed.", err=True)
        names = {name for name in names if not SUITE[name].sadt}

    setup = Setup(
        model=model,
        flags=[*flags, f"--dtype={chosen_dtype(args.dtype)}"],
        vectors=list(vectors),
        images=images.resolve().name if images else None,
        vllm=__version__,
        device=current_platform.get_device_name(),
    )
    chats = Chats(find_photos(images), config.hf_config.model_type in ("idefics3", "smolvlm"))
    results = Results.open(output, setup)
    output.mkdir(parents=True, exist_ok=True)
    unwind_on_signals()
    suite = {name: workload for name, workload in SUITE.items() if name in names}
    together = current_platform.is_cpu() if together is None else together
    Rounds(results, output, chats).run(suite, rounds, together)
    print_tables(results)
    plot(results, output / "plot.png")
