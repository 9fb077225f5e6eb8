"""Reads the model at some objects' words, and scores each by the request's method."""

from functools import cache
from math import exp

import numpy as np

from vllm_pti.detector import Layers, Signals
from vllm_pti.sadt import llcc
from vllm_pti.sadt.asking import log_odds_of_no, question
from vllm_pti.sadt.claims import Claim
from vllm_pti.sadt.forced import Forced
from vllm_pti.sadt.options import Check, Repair
from vllm_pti.sadt.probe import Probe, Reading
from vllm_pti.sadt.report import Patch, Verdict
from vllm_pti.sadt.scene import Result, Scene, Served, Steps

THRESHOLD = 0.5
# A repair may cost a true object to remove a false one, but only where its score is a true chance.
REPAIR_THRESHOLD = 0.2


def threshold(name: str, served: Served, check: Check) -> float:
    if check.threshold is not None:
        return check.threshold
    known = check.method == "calibrated" and served.detector and served.detector.knows(name)
    return REPAIR_THRESHOLD if known and isinstance(check, Repair) else THRESHOLD


def evidence_layers(served: Served, check: Check) -> Layers:
    if check.method == "calibrated":
        assert served.detector
        return served.detector
    depth, band = served.layers, llcc.band(served.layers)
    # Small models' image rows turn into words only in their last layers.
    last = list(range(depth - depth // 8, depth + 1))
    return Layers(attention_layers=band, lens_layers=band if check.method == "llcc" else last)


def probe_for(
    layers: Layers, depth: int, forced: Forced, claims: list[Claim], check: Check
) -> Probe:
    attention, lens = layers.attention_layers, layers.lens_layers
    if check.signals:
        attention = list(range(depth))
        lens = [*lens, *(range(depth + 1) if check.lens_layers is None else check.lens_layers)]
    firsts = [forced.token_at(claim.start) for claim in claims]
    lasts = [forced.token_at(claim.end - 1) for claim in claims]
    return Probe(
        answer_length=max(lasts) + 1,
        objects=[(forced.tokens[index], index) for index in firsts],
        attention_layers=sorted(set(attention)),
        lens_layers=sorted(set(lens)),
        lens_norm=check.method != "llcc",
        states=[max(lasts) - last for last in lasts],
    )


def judge(scene: Scene, forced: Forced, claims: list[Claim], check: Check) -> Steps[list[Verdict]]:
    served, layers = scene.served, evidence_layers(scene.served, check)
    probe = probe_for(layers, served.layers, forced, claims, check)
    (result,) = yield [scene.force(forced.tokens[: probe.answer_length], probe)]
    reading = result.read()
    images, boxes = scene.patches(reading, result.output.prompt_token_ids or [])
    shown = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))
    attention = reading.attention[:, np.isin(probe.attention_layers, layers.attention_layers)]
    lens_tokens = reading.lens_tokens[np.isin(probe.lens_layers, layers.lens_layers)]
    word_of = cache(lambda token: served.tokenizer.decode([token]).strip())
    replies: list[Result] = []
    if check.method != "llcc":
        with_state = check.method == "calibrated" or check.states
        replies = yield [scene.ask(question(claim.name), with_state) for claim in claims]

    verdicts = []
    for index, (claim, maps) in enumerate(zip(claims, attention, strict=True)):
        weights = maps.mean(0)
        attended = shown[np.argsort(-weights[shown])[: check.top_k]]
        evidence = [
            Patch(
                image=images[patch],
                box=boxes[patch].round(4).tolist(),
                attention=weights[patch],
                lens=[*dict.fromkeys(filter(None, map(word_of, lens_tokens[::-1, patch])))],
            )
            for patch in attended
        ]
        signals = gather(probe, reading, index, attended, replies[index] if replies else None)
        if check.method == "llcc":
            name, first = claim.name.lower(), word_of(probe.objects[index][0]).lower()
            spellings = {name, name.split()[-1], first} - {""}
            invented = llcc.is_invented(spellings, maps, lens_tokens, word_of, check)
            score = None if invented is None else float(invented)
        else:
            score = chance(signals, served, check)
        signals.states = signals.states if check.states else None
        verdicts.append(
            Verdict(
                score=score,
                hallucinated=score is not None and score > threshold(claim.name, served, check),
                evidence=evidence,
                signals=signals if check.signals else None,
            )
        )
    return verdicts


def chance(signals: Signals, served: Served, check: Check) -> float | None:
    if signals.asked is None:
        return None
    if check.method == "ask":
        return 1 / (1 + exp(-signals.asked))
    assert served.detector
    return served.detector.chance(signals)


def gather(
    probe: Probe, reading: Reading, index: int, attended: np.ndarray, reply: Result | None
) -> Signals:
    def by_layer(layers: list[int], values: np.ndarray) -> dict[int, float]:
        return dict(zip(layers, values.tolist(), strict=True))

    lens, states = reading.lens_logprobs[index], [reading.states[index]]
    if reply and reply.probed:
        states.append(reply.read().states[0])
    return Signals(
        position=probe.objects[index][1],
        logprob=reading.logprobs[index],
        entropy=reading.entropies[index],
        image_attention=by_layer(probe.attention_layers, reading.attention[index].sum(1)),
        lens_best=by_layer(probe.lens_layers, lens.max(1)),
        lens_attended=by_layer(probe.lens_layers, lens[:, attended].max(1)),
        asked=log_odds_of_no(reply.output) if reply else None,
        states=np.array(states, float).round(3).tolist(),
    )
