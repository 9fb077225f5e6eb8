"""Runs checks and repairs on a `vllm.LLM`, many at a time."""

from collections.abc import Iterable, Sequence
from itertools import batched, islice
from typing import Any

from vllm import LLM

from vllm_pti.catalog import Steering
from vllm_pti.errors import PTIError
from vllm_pti.sadt.probe import COLLECT
from vllm_pti.sadt.scene import TOKENIZATION, Call, Result, Scene, Served, Steps, advance

TOGETHER = 64  # Their images are held in memory, and should stay in the prefix cache.
PROBING = 7  # The worker has room for so many readings of the largest size.


def scenes(
    served: Served, conversations: Sequence[list[Any]], steering: Steering | None, answers: int
) -> Iterable[Scene]:
    if len(conversations) != answers:
        raise PTIError(f"sadt: {len(conversations)} conversations have {answers} answers")
    params = served.renderer.default_chat_tok_params.with_kwargs(**TOKENIZATION)
    prompts = (served.renderer.tokenize_prompt(served.render(c), params) for c in conversations)
    return (Scene(served, prompt, steering) for prompt in prompts)


def run_all[T](llm: LLM, work: Iterable[Steps[T]]) -> list[T]:
    return [each for some in batched(work, TOGETHER, strict=False) for each in run(llm, some)]


def run(llm: LLM, work: Sequence[Steps[Any]]) -> list[Any]:
    """Probes go first, so that the slow calls, which write text, all run in one batch."""
    states: list[Any] = [advance(steps, None) for steps in work]
    while waiting := [index for index, state in enumerate(states) if isinstance(state, list)]:
        probing = [index for index in waiting if any(call.probe_id for call in states[index])]
        due = probing[:PROBING] or waiting
        results = iter(generate(llm, [call for index in due for call in states[index]]))
        for index in due:
            states[index] = advance(work[index], list(islice(results, len(states[index]))))
    return states


def generate(llm: LLM, calls: list[Call]) -> list[Result]:
    prompts: Any = [call.prompt for call in calls]
    params = [call.params for call in calls]
    outputs = llm.generate(prompts, params, use_tqdm=False, tokenization_kwargs=TOKENIZATION)
    return [
        Result.of_probe(output, llm.collective_rpc(COLLECT, args=(call.probe_id,)))
        if call.probe_id
        else Result(output)
        for call, output in zip(calls, outputs, strict=True)
    ]
