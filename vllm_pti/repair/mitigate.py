"""Checks one generated answer, and repairs it by the request's strategy."""

from dataclasses import replace

from vllm import CompletionOutput, SamplingParams

from vllm_pti.errors import PTIError
from vllm_pti.repair.paper import harm_and_veed
from vllm_pti.repair.rewind import rewind
from vllm_pti.repair.rewrite import rewrite
from vllm_pti.repair.writer import Draft, Writer
from vllm_pti.sadt.options import Repair
from vllm_pti.sadt.report import Original, Report
from vllm_pti.sadt.scene import Scene, Steps

STRATEGIES = {"rewrite": rewrite, "rewind": rewind, "paper": harm_and_veed}

type Repaired = tuple[CompletionOutput, Report]


def mitigate(
    scene: Scene, choice: CompletionOutput, params: SamplingParams, options: Repair
) -> Steps[Repaired]:
    """`params` made `choice`. An answer that cannot be checked comes back as it is, and says so."""
    writer, strategy = Writer(scene, params, choice.index, options), options.strategy
    try:
        first = yield from writer.check(Draft.of(choice), list(choice.token_ids))
        if not first.doubts:
            return choice, first.report
        # Sentences cannot be spliced into JSON or a grammar, nor dropped where a length is owed.
        if strategy == "rewrite" and (writer.is_structured(first) or params.min_tokens):
            strategy = "rewind"
        draft, report = yield from STRATEGIES[strategy](writer, first)
    except PTIError as error:
        return choice, Report.unchecked(options.method, error)

    kept, objects = {found.name for found in report.objects}, []
    for found in first.report.objects:
        objects.append(
            found.model_copy(update={"fate": "kept" if found.name in kept else "removed"})
        )
    original = Original(text=choice.text, objects=objects)
    if draft.text != choice.text:
        tokens = writer.tokens(draft.text)
        choice = replace(
            choice, **draft._asdict(), token_ids=tokens, logprobs=None, cumulative_logprob=None
        )
    return choice, report.model_copy(update={"strategy": strategy, "original": original})
