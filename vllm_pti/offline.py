"""Steering for `vllm.LLM`."""

from os import PathLike, fspath
from typing import Any
from weakref import WeakKeyDictionary

from vllm import LLM, SamplingParams

from vllm_pti.catalog import Catalog
from vllm_pti.engine.startup import load_catalog, read_settings
from vllm_pti.errors import PTIError
from vllm_pti.options import Options
from vllm_pti.order import Order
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
    if llm not in _catalogs:
        config = llm.llm_engine.vllm_config
        if config.scheduler_config.scheduler_cls != HOOKS["scheduler_cls"]:
            raise PTIError("This LLM cannot steer. Build it with `LLM(model, **engine_args())`.")
        _catalogs[llm] = load_catalog(read_settings(config.additional_config), config.model_config)
    options = Options.from_field(pti)
    if options is None:
        return params
    steering = _catalogs[llm].resolve(options)
    if not any(steering.strengths.values()):
        return params
    return Order(**dict(steering), prompt_length=prompt_length).attach(params)
