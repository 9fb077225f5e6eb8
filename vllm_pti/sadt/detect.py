"""Checks the objects in one text against the images."""

import secrets
from collections.abc import Callable
from functools import cache
from threading import Lock

import numpy as np

from vllm_pti.errors import PTIError
from vllm_pti.sadt import llcc
from vllm_pti.sadt.asking import chance_of_no, question
from vllm_pti.sadt.claims import Claim, find_claims
from vllm_pti.sadt.forced import Forced
from vllm_pti.sadt.grammar import english
from vllm_pti.sadt.options import MAX_OBJECTS, Check
from vllm_pti.sadt.probe import Probe, Reading
from vllm_pti.sadt.report import Found, Patch, Report, Signals
from vllm_pti.sadt.scene import Result, Scene, Served, Steps
from vllm_pti.sadt.things import things

MAX_CHARACTERS = 50_000

_loading = Lock()


def prepare(served: Served, check: Check) -> None:
    """Refuses, before an answer is paid for, a check that could not be made."""
    served.check()
    llcc.need_wordnet(check)
    with _loading:
        english()
        if not check.objects:
            things()


def detect(scene: Scene, text: str, tokens: list[int] | None, check: Check) -> Steps[Report]:
    """`tokens` are those that the model generated, if `text` is its own."""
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

    verdicts = {}
    if first:
        tokenizer = scene.served.tokenizer
        if tokens is None:
            forced = Forced.written(text, scene.prompt["prompt_token_ids"], tokenizer)
        else:
            forced = Forced.generated(text, tokens, tokenizer)
        verdicts = dict(
            zip(first, (yield from judge(scene, forced, [*first.values()], check)), strict=True)
        )
    objects = [
        Found(text=text[claim.start : claim.end], **claim._asdict(), **verdicts[claim.name])
        for claim in claims
    ]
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


def judge(scene: Scene, forced: Forced, claims: list[Claim], check: Check) -> Steps[list[dict]]:
    """The fields of a `Found` that are not a `Claim`'s."""
    layers, is_llcc = scene.served.layers, check.method == "llcc"
    band = llcc.band(layers)
    # Small models' image rows turn into words only in their last layers.
    lens_band = band if is_llcc else list(range(layers - layers // 8, layers + 1))
    before = [forced.token_at(claim.start) for claim in claims]
    probe = Probe(
        id=secrets.token_hex(16),
        answer_length=max(before),
        objects=[(forced.tokens[index], index) for index in before],
        attention_layers=list(range(layers)) if check.signals else band,
        lens_layers=list(range(layers + 1)) if check.signals else lens_band,
        lens_norm=not is_llcc,
    )
    (result,) = yield [scene.force(forced.tokens[: probe.answer_length], probe)]
    reading = read(result)
    images, boxes = scene.patches(reading, result.output.prompt_token_ids or [])
    attention = reading.attention[:, np.isin(probe.attention_layers, band)]
    lens_tokens = reading.lens_tokens[np.isin(probe.lens_layers, lens_band)]
    word_of: Callable[[int], str] = cache(
        lambda token: scene.served.tokenizer.decode([token]).strip()
    )

    scores: list[float | None] = []
    if is_llcc:
        for claim, maps, (token, _) in zip(claims, attention, probe.objects, strict=True):
            spellings = {claim.name.lower(), claim.name.lower().split()[-1], word_of(token).lower()}
            invented = llcc.is_invented(spellings - {""}, maps, lens_tokens, word_of, check)
            scores.append(None if invented is None else float(invented))
    else:
        answers = yield [scene.ask(question(claim.name)) for claim in claims]
        scores = [chance_of_no(answer.output) for answer in answers]

    verdicts = []
    for index, (score, weights) in enumerate(zip(scores, attention.mean(1), strict=True)):
        attended = np.argsort(-weights)[: check.top_k]
        evidence = [
            Patch(
                image=images[patch],
                box=boxes[patch].round(4).tolist(),
                attention=weights[patch],
                lens=[*dict.fromkeys(filter(None, map(word_of, lens_tokens[::-1, patch])))],
            )
            for patch in attended
        ]
        verdicts.append(
            {
                "score": score,
                "hallucinated": score is not None and score > check.threshold,
                "evidence": evidence,
                "signals": signals(reading, index, attended) if check.signals else None,
            }
        )
    return verdicts


def read(result: Result) -> Reading:
    (choice,) = result.output.outputs
    if choice.finish_reason == "error" and isinstance(choice.stop_reason, str):
        raise PTIError(choice.stop_reason, "sadt")
    if result.reading is None:
        raise RuntimeError("sadt: the engine kept no reading of the answer; see its log")
    return Reading.load(result.reading)


def signals(reading: Reading, index: int, attended: np.ndarray) -> Signals:
    lens = reading.lens_logprobs[index]
    return Signals(
        logprob=reading.logprobs[index],
        entropy=reading.entropies[index],
        image_attention=reading.attention[index].sum(1).tolist(),
        lens_best=lens.max(1).tolist(),
        lens_attended=lens[:, attended].max(1).tolist(),
    )
