"""Runs checks on a `vllm.LLM`, many at a time."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from vllm import LLM, CompletionOutput

from vllm_pti.catalog import Steering
from vllm_pti.errors import PTIError
from vllm_pti.sadt.detect import detect, or_unchecked, prepare
from vllm_pti.sadt.options import Check
from vllm_pti.sadt.probe import COLLECT
from vllm_pti.sadt.report import Report
from vllm_pti.sadt.scene import TOKENIZATION, Call, Result, Scene, Served, Steps, advance

TOGETHER = 7  # The worker has room for so many readings of the largest size.


def detect_all(
    llm: LLM,
    conversations: Sequence[list[Any]],
    answers: Sequence[str | CompletionOutput],
    steering: Steering | None,
    check: Check,
) -> list[Report]:
    if len(conversations) != len(answers):
        raise PTIError(f"sadt: {len(conversations)} conversations have {len(answers)} answers")
    served = Served(llm.llm_engine.vllm_config, llm.renderer)
    prepare(served, check)

    def steps(messages: list[Any], answer: str | CompletionOutput) -> Steps[Report]:
        params = served.renderer.default_chat_tok_params.with_kwargs(**TOKENIZATION)
        scene = Scene(
            served, served.renderer.tokenize_prompt(served.render(messages), params), steering
        )
        if isinstance(answer, str):
            return or_unchecked(detect(scene, answer, None, check), check)
        return or_unchecked(detect(scene, answer.text, list(answer.token_ids), check), check)

    pending, reports = map(steps, conversations, answers), []
    while some := list(islice(pending, TOGETHER)):
        reports += run(llm, some)
    return reports


def run(llm: LLM, checks: list[Steps[Report]]) -> list[Any]:
    states: list[Any] = [advance(steps, None) for steps in checks]
    while waiting := [index for index, state in enumerate(states) if isinstance(state, list)]:
        results = iter(generate(llm, [call for index in waiting for call in states[index]]))
        for index in waiting:
            states[index] = advance(checks[index], list(islice(results, len(states[index]))))
    return states


def generate(llm: LLM, calls: list[Call]) -> list[Result]:
    prompts: Any = [call.prompt for call in calls]
    params = [call.params for call in calls]
    outputs = llm.generate(prompts, params, use_tqdm=False, tokenization_kwargs=TOKENIZATION)
    return [
        Result(
            output, llm.collective_rpc(COLLECT, args=(call.probe_id,))[0] if call.probe_id else None
        )
        for call, output in zip(calls, outputs, strict=True)
    ]
