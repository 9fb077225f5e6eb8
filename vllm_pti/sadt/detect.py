"""Checks the objects in one text against the images."""

from threading import Lock

from vllm_pti.errors import PTIError
from vllm_pti.sadt import llcc
from vllm_pti.sadt.claims import Claim, find_claims
from vllm_pti.sadt.forced import Forced
from vllm_pti.sadt.grammar import english
from vllm_pti.sadt.judge import judge
from vllm_pti.sadt.options import MAX_OBJECTS, Check
from vllm_pti.sadt.report import Found, Report, Verdict
from vllm_pti.sadt.scene import Scene, Served, Steps
from vllm_pti.sadt.things import things

MAX_CHARACTERS = 50_000

_loading = Lock()


def prepare(served: Served, check: Check) -> None:
    """Refuses, before an answer is paid for, a check that could not be made."""
    served.check()
    if check.method == "calibrated" and not served.detector:
        raise PTIError(
            "sadt.method: no vectors file with a detector for this model is loaded; make one with "
            '`vllm-pti calibrate`, or send "method": "ask" or "llcc", which need none',
            "sadt.method",
        )
    if max(check.lens_layers or [0]) > served.layers:
        raise PTIError(f"sadt.lens_layers: the last is {served.layers}", "sadt.lens_layers")
    llcc.need_wordnet(check)
    with _loading:
        english()
        if not check.objects:
            things()


def detect(
    scene: Scene,
    text: str,
    tokens: list[int] | None,
    check: Check,
    verdicts: dict[str, Verdict] | None = None,
) -> Steps[Report]:
    """`tokens` are those that the model generated, if `text` is its own.

    `verdicts`, by name, stand as they are, and the new ones are added to them.
    """
    if not text.strip():
        raise PTIError("sadt: there is no text to check", "text")
    if len(text) > MAX_CHARACTERS:
        raise PTIError(f"sadt: the text is over {MAX_CHARACTERS} characters; split it", "text")
    claims, foreign = find_claims(text, check.objects)
    # A later mention mostly copies the first, so the first is judged for all.
    first: dict[str, Claim] = {}
    for claim in claims:
        first.setdefault(claim.name, claim)
    if len(first) > MAX_OBJECTS:
        raise PTIError(
            f"sadt: the text names over {MAX_OBJECTS} objects; split it, or list `objects`", "text"
        )

    verdicts = {} if verdicts is None else verdicts
    if new := [claim for name, claim in first.items() if name not in verdicts]:
        if tokens is None:
            forced = scene.written(text)
        else:
            forced = Forced.generated(text, tokens, scene.served.tokenizer)
        judged = yield from judge(scene, forced, new, check)
        verdicts.update((claim.name, one) for claim, one in zip(new, judged, strict=True))
    objects = []
    for claim in claims:
        fields = claim._asdict() | dict(verdicts[claim.name])
        if claim is not first[claim.name]:
            del fields["signals"]
        objects.append(Found(text=text[claim.start : claim.end], **fields))
    reason = None
    if foreign:
        reason = "some of the text is not English; list the `objects` to check in it"
    elif check.method != "llcc" and any(found.score is None for found in objects):
        reason = "asked about an object, the model said neither yes nor no"
    return Report(method=check.method, checked=not reason, objects=objects, reason=reason)


def or_unchecked(steps: Steps[Report], check: Check) -> Steps[Report]:
    """For where a refusal would lose other work, such as the answer itself."""
    try:
        return (yield from steps)
    except PTIError as error:
        return Report.unchecked(check.method, error)
