"""Steering, detection and repair for `vllm.LLM`."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any
from weakref import WeakKeyDictionary

from vllm import LLM, CompletionOutput, SamplingParams

from vllm_pti.catalog import Catalog, Steering
from vllm_pti.engine.startup import load_catalog, read_settings
from vllm_pti.errors import PTIError, parse
from vllm_pti.options import Options
from vllm_pti.order import Order
from vllm_pti.repair.mitigate import Repaired
from vllm_pti.repair.mitigate import mitigate as repair_answer
from vllm_pti.sadt.batch import run_all, scenes
from vllm_pti.sadt.detect import detect as detect_objects
from vllm_pti.sadt.detect import or_unchecked, prepare
from vllm_pti.sadt.options import Check, Repair
from vllm_pti.sadt.report import Report
from vllm_pti.sadt.scene import Scene, Served, Steps
from vllm_pti.settings import HOOKS, PLUGIN, Settings

_catalogs: WeakKeyDictionary[LLM, Catalog] = WeakKeyDictionary()


def engine_args(*vectors: str | PathLike[str]) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`. Each of `vectors` is a `[NAME=]FILE`."""
    settings = Settings(vectors=[fspath(file) for file in vectors], offline=True)
    return {**HOOKS, "additional_config": {PLUGIN: settings.model_dump()}}


def steered(
    llm: LLM, params: SamplingParams, pti: Any = True, prompt_length: int | None = None
) -> SamplingParams:
    """`params`, steered as by the server's `pti` field.

    For a prompt that ends in the start of an answer, `prompt_length` is its length in tokens
    without that answer.
    """
    steering = resolve(llm, pti)
    if not (steering and steering.steers):
        return params
    return Order(**dict(steering), prompt_length=prompt_length).attach(params)


def detect(
    llm: LLM,
    conversations: Sequence[list[Any]],
    answers: Sequence[str | CompletionOutput],
    *,
    pti: Any = False,
    **options: Any,
) -> list[Report]:
    """Checks an answer to each conversation, as the server's `sadt` field does.

    An answer is any text, or what `llm.chat` generated with this `pti`.
    """
    check = parse(Check, options, "sadt")

    def steps(scene: Scene, answer: str | CompletionOutput) -> Steps[Report]:
        own = (answer, None) if isinstance(answer, str) else (answer.text, list(answer.token_ids))
        return or_unchecked(detect_objects(scene, own[0], own[1], check), check)

    shown = scenes(ready(llm, check), conversations, resolve(llm, pti), len(answers))
    return run_all(llm, map(steps, shown, answers, strict=True))


def mitigate(
    llm: LLM,
    conversations: Sequence[list[Any]],
    answers: Sequence[CompletionOutput],
    params: SamplingParams,
    *,
    pti: Any = False,
    **options: Any,
) -> list[Repaired]:
    """Each answer, repaired, with its report. `llm.chat` made it with `params` and this `pti`."""
    repair = parse(Repair, options, "sadt")
    shown = scenes(ready(llm, repair), conversations, resolve(llm, pti), len(answers))
    pairs = zip(shown, answers, strict=True)
    return run_all(llm, (repair_answer(scene, answer, params, repair) for scene, answer in pairs))


def ready(llm: LLM, check: Check) -> Served:
    served = Served(llm.llm_engine.vllm_config, llm.renderer, catalog_of(llm).detector)
    prepare(served, check)
    return served


def resolve(llm: LLM, pti: Any) -> Steering | None:
    catalog, options = catalog_of(llm), Options.from_field(pti)
    return catalog.resolve(options) if options else None


def catalog_of(llm: LLM) -> Catalog:
    if llm not in _catalogs:
        config = llm.llm_engine.vllm_config
        if config.scheduler_config.scheduler_cls != HOOKS["scheduler_cls"]:
            raise PTIError("This LLM cannot steer. Build it with `LLM(model, **engine_args())`.")
        _catalogs[llm] = load_catalog(read_settings(config.additional_config), config.model_config)
    return _catalogs[llm]
