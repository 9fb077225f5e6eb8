"""Keeps the answer up to its first doubted object, forbids that, and has the model go on."""

from vllm_pti.repair.writer import Checked, Draft, Writer
from vllm_pti.sadt.scene import Steps


def rewind(writer: Writer, first: Checked) -> Steps[Checked]:
    best = last = first
    for _ in range(writer.options.rounds):
        if not last.doubts:
            break
        writer.ban(last.report.doubted)
        kept = (
            "" if writer.constrained else last.draft.text[: last.report.doubted[0].start].rstrip()
        )
        (result,) = yield [writer.resume(writer.tokens(kept))]
        draft = Draft.of(result.choice, kept)
        draft = writer.bounded(draft) if kept else draft
        if not writer.accepts(draft, first):
            break
        last = yield from writer.check(draft)
        best = min(best, last, key=lambda checked: checked.doubts)
    return best
