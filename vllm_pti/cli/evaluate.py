"""`vllm-pti eval`."""

import itertools
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vllm_pti.cli.options import (
    FILE,
    FOLDER,
    coco_option,
    json_object,
    load_labelled,
    stack,
    synonyms_option,
)

if TYPE_CHECKING:
    from vllm_pti.evaluation.benchmark import Benchmark

MAX_SETTINGS = 200


def named_setting(text: str) -> tuple[str, Any]:
    match = re.fullmatch(r"([\w.-]+)=(.+)", text, re.DOTALL)
    name, value = match.groups() if match else ("steered" if text == "true" else text, text)
    return name, json.loads(value)


def axis(text: str) -> list[tuple[str, Any]]:
    key, _, values = text.partition("=")
    return [(key, v if key == "vectors" else float(v)) for v in values.split(",")]


run_options = stack(
    click.option("--url", default="http://127.0.0.1:8000/v1", help="An OpenAI-compatible server."),
    click.option("--model", help="Defaults to the first that the server lists."),
    click.option("--api-key", envvar="VLLM_API_KEY", show_envvar=True),
    click.option(
        "-o",
        "--output",
        type=click.Path(file_okay=False, path_type=Path),
        required=True,
        help="The folder for answers and reports. A run resumes from what it holds.",
    ),
    click.option(
        "--pti",
        type=named_setting,
        multiple=True,
        metavar="[NAME=]JSON",
        help="A value of the `pti` field to compare with the plain model. Repeat it for more. "
        "Defaults to true, on a vllm-pti server.",
    ),
    click.option(
        "--grid",
        type=axis,
        multiple=True,
        metavar="KEY=V1,V2",
        help="Values for a key of `pti`. Every combination of them is run.",
    ),
    click.option("--decoding", type=click.Choice(["greedy", "nucleus", "beam"]), default="greedy"),
    click.option(
        "--max-tokens", type=click.IntRange(1), help="512, or 32 for yes-or-no questions."
    ),
    click.option("--system", help="A system prompt."),
    click.option("--seed", default=0, help="For nucleus sampling."),
    click.option(
        "--extra-body", type=json_object, default="{}", metavar="JSON", help="More request fields."
    ),
    click.option("--limit", type=click.IntRange(1), help="Use only the first so many images."),
    click.option("--concurrency", type=click.IntRange(1, 1000), default=64),
    click.option("--rescore", is_flag=True, help="Score the stored answers, with no server."),
)
images_option = click.option(
    "--images", type=FOLDER, help="The benchmark's images, if they are not below --data."
)


def run(benchmark: "Benchmark", judge: dict[str, Any] | None = None, **options: Any) -> None:
    from vllm_pti.errors import PTIError
    from vllm_pti.evaluation.endpoint import Endpoint
    from vllm_pti.evaluation.judge import add_judgements
    from vllm_pti.evaluation.mmhal import MMHal
    from vllm_pti.evaluation.report import Results, print_table, write_report
    from vllm_pti.evaluation.runner import PLAIN, Protocol, Runner
    from vllm_pti.evaluation.scores import score
    from vllm_pti.options import Options

    named = [(PLAIN, False), *options["pti"]]
    for point in itertools.product(*options["grid"]) if options["grid"] else ():
        named.append((" ".join(f"{key}={value}" for key, value in point), dict(point)))
        if len(named) > MAX_SETTINGS:
            raise PTIError(f"--grid makes more than {MAX_SETTINGS} settings.")
    if len(settings := dict(named)) < len(named):
        raise PTIError("Two settings have the same name.")
    for value in settings.values():
        Options.from_field(value)
    if "pti" in options["extra_body"]:
        raise PTIError("--extra-body cannot hold `pti`. Use --pti.")

    images = set(list(dict.fromkeys(q.image for q in benchmark.questions))[: options["limit"]])
    benchmark.questions = [q for q in benchmark.questions if q.image in images]
    if not images:
        raise PTIError("These files give no question to ask.")

    online, output = not options["rescore"], options["output"]
    endpoint = Endpoint(options["url"], options["api_key"], options["model"]) if online else None
    runner = Runner(output, endpoint, options["concurrency"])
    if len(settings) == 1 and runner.server.vectors:
        settings["steered"] = True
    options["max_tokens"] = options["max_tokens"] or benchmark.max_tokens
    protocol = Protocol(**{name: options[name] for name in Protocol.__annotations__})
    answers = runner.ask([(question, protocol) for question in benchmark.questions], settings)
    if judge and isinstance(benchmark, MMHal):
        endpoint = Endpoint(**judge) if online else None
        answers = add_judgements(runner, benchmark, answers, judge["model"], endpoint)

    results = Results(
        benchmark=benchmark.name,
        server=runner.server,
        protocol=protocol,
        settings=settings,
        images=len(images),
        questions=len(benchmark.questions),
        scores=score(benchmark, answers),
    )
    print_table(results)
    write_report(output, results, benchmark, answers)
    click.echo(f"Wrote {output / 'results.json'} and {output / 'report.html'}.")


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
