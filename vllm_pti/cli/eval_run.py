"""What every `vllm-pti eval` command shares: its options, and the run itself."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vllm_pti.cli.options import json_object, stack
from vllm_pti.errors import PTIError, parse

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
    click.option(
        "--mitigate",
        type=named_setting,
        multiple=True,
        metavar="[NAME=]JSON",
        help="Options for a repair, or {}, to run on each steered setting. Repeat it for more.",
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


def read_settings(options: dict[str, Any]) -> dict[str, Any]:
    from vllm_pti.evaluation.runner import PLAIN
    from vllm_pti.options import Options

    named = [(PLAIN, False), *(pair for pair in options["pti"] if pair[1] is not False)]
    for point in itertools.product(*options["grid"]) if options["grid"] else ():
        named.append((" ".join(f"{key}={value}" for key, value in point), dict(point)))
        if len(named) > MAX_SETTINGS:
            raise PTIError(f"--grid makes more than {MAX_SETTINGS} settings.")
    for _, value in named:
        Options.from_field(value)
    for field, flag in (("pti", "--pti"), ("sadt", "--mitigate")):
        if field in options["extra_body"]:
            raise PTIError(f"--extra-body cannot hold `{field}`. Use {flag}.")
    return by_name(named)


def by_name(named: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(named)) < len(named):
        raise PTIError("Two settings have the same name.")
    return dict(named)


def with_repairs(
    settings: dict[str, Any], named: Sequence[tuple[str, Any]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings, and more for each repair on each steered one; then those ones' `sadt`.

    With no steered setting, the plain one is repaired.
    """
    from vllm_pti.sadt.options import Repair

    rows, repairs = list(settings.items()), {}
    for (steered, pti), (name, value) in itertools.product(rows[1:] or rows, named):
        parse(Repair, value, "--mitigate")
        rows.append((f"{steered} + {'mitigate' if name == '{}' else name}", pti))
        repairs[rows[-1][0]] = value | {"mode": "mitigate"}
    return by_name(rows), repairs


def run(benchmark: Benchmark, judge: dict[str, Any] | None = None, **options: Any) -> None:
    from vllm_pti.evaluation.benchmark import Answer
    from vllm_pti.evaluation.detection import Detection
    from vllm_pti.evaluation.endpoint import Endpoint
    from vllm_pti.evaluation.judge import add_judgements
    from vllm_pti.evaluation.mmhal import MMHal
    from vllm_pti.evaluation.report import Results, print_table, write_report
    from vllm_pti.evaluation.runner import Protocol, Runner
    from vllm_pti.evaluation.scores import score

    settings = read_settings(options)
    if options["mitigate"] and isinstance(benchmark, Detection):
        raise PTIError("A repair is measured by `eval chair --mitigate`.")
    images = set(list(dict.fromkeys(q.image for q in benchmark.questions))[: options["limit"]])
    benchmark.questions = [q for q in benchmark.questions if q.image in images]
    if not images:
        raise PTIError("These files give no question to ask.")

    online, output = not options["rescore"], options["output"]
    endpoint = Endpoint(options["url"], options["api_key"], options["model"]) if online else None
    runner = Runner(output, endpoint, options["concurrency"])
    if len(settings) == 1 and not options["pti"] and runner.server.vectors:
        settings["steered"] = True
    options["max_tokens"] = options["max_tokens"] or benchmark.max_tokens
    protocol = Protocol(**{name: options[name] for name in Protocol.__annotations__})
    settings, sadt = with_repairs(settings, options["mitigate"])
    if given := [Answer(q.given) for q in benchmark.questions if q.given]:
        answers = dict.fromkeys(settings, given)
    else:
        answers = runner.ask([(q, protocol) for q in benchmark.questions], settings, sadt)
    if isinstance(benchmark, Detection):
        answers = benchmark.add_reports(runner, answers, settings, protocol)
        sadt = dict(benchmark.checks)
    if judge and isinstance(benchmark, MMHal):
        endpoint = Endpoint(**judge) if online else None
        answers = add_judgements(runner, benchmark, answers, judge["model"], endpoint)

    results = Results(
        benchmark=benchmark.name,
        server=runner.server,
        protocol=protocol,
        settings=settings,
        sadt=sadt,
        images=len(images),
        questions=len(benchmark.questions),
        scores=score(benchmark, answers),
    )
    print_table(results)
    write_report(output, results, benchmark, answers)
    click.echo(f"Wrote {output / 'results.json'} and {output / 'report.html'}.")
