"""Keeps every sentence without a doubted object, and has the model fill the gaps between them."""

from itertools import accumulate

from vllm import CompletionOutput

from vllm_pti.repair.sentences import gaps, is_finished, splice, split
from vllm_pti.repair.writer import Checked, Writer
from vllm_pti.sadt.scene import Steps

MAX_GAPS = 8  # In one round. They are filled at the same time.
MAX_FILL = 64  # Tokens, which bounds a round's time.
SLACK = 16  # Tokens past a gap's length, in which to finish a sentence.


def rewrite(writer: Writer, first: Checked) -> Steps[Checked]:
    last = first
    for _ in range(writer.options.rounds):
        last = yield from fill_gaps(writer, last)
        if not last.doubts:
            return last

    sentences, open_gaps = cut(last)
    text = splice(sentences, dict.fromkeys(open_gaps, ""))
    if text.strip():
        shortened = yield from writer.check(writer.bounded(last.draft._replace(text=text)))
        if shortened.report.objects:
            return shortened
    # To say nothing is no repair.
    return min(first, last, key=lambda checked: checked.doubts)


def cut(checked: Checked) -> tuple[list[str], list[range]]:
    sentences = split(checked.draft.text)
    return sentences, gaps(sentences, (found.start for found in checked.report.doubted))


def fill_gaps(writer: Writer, last: Checked) -> Steps[Checked]:
    sentences, open_gaps = cut(last)
    del open_gaps[MAX_GAPS:]
    writer.ban(last.report.doubted)
    old = ["".join(sentences[gap.start : gap.stop]) for gap in open_gaps]
    calls = []
    for number, gap in enumerate(open_gaps):
        before = writer.tokens(
            splice(sentences[: gap.start], dict.fromkeys(open_gaps[:number], ""))
        )
        length = min(len(writer.tokens(old[number])) + SLACK, MAX_FILL, writer.room_after(before))
        calls.append(writer.resume(before, max_tokens=max(1, length)))
    results = yield calls

    said = {gist(sentence) for sentence in sentences}
    fills = {
        gap: fill(result.choice, text, said)
        for gap, text, result in zip(open_gaps, old, results, strict=True)
    }
    draft = writer.bounded(last.draft._replace(text=splice(sentences, fills)))
    return (yield from writer.check(draft)) if draft.text.strip() else last


def fill(choice: CompletionOutput, old: str, said: set[str]) -> str:
    """Whole, new sentences, that end as the gap did and come nearest to its length."""
    new = split(choice.text)
    if new and choice.finish_reason != "stop" and not is_finished(new[-1]):
        new.pop()
    new = [*{gist(one): one for one in new if gist(one) not in said}.values()]
    endings = [
        text for text in accumulate(new) if is_finished(text) or not is_finished(split(old)[-1])
    ]
    text = min(endings, key=lambda text: abs(len(text) - len(old)), default="").rstrip()
    said.update(map(gist, split(text)))
    return text


def gist(sentence: str) -> str:
    return "".join(filter(str.isalpha, sentence.lower()))
