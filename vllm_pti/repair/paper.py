"""The paper's repair: HARM for visual uncertainty, and VEED for contextual priors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vllm_pti.repair.masks import masked
from vllm_pti.repair.writer import Checked, Draft, Writer
from vllm_pti.sadt.claims import find_claims
from vllm_pti.sadt.judge import evidence_layers
from vllm_pti.sadt.options import MAX_ROUNDS
from vllm_pti.sadt.probe import Probe
from vllm_pti.sadt.report import Found
from vllm_pti.sadt.scene import Scene, Steps


def harm_and_veed(writer: Writer, first: Checked) -> Steps[Checked]:
    """Sets each doubted object's `cause`."""
    doubted = first.report.doubted
    (result,) = yield [writer.resume([], without(writer, doubted))]
    draft = Draft.of(result.choice)
    again = {head(claim.name) for claim in find_claims(draft.text, writer.options.objects).found}
    for found in doubted:
        found.cause = "contextual_prior" if head(found.name) in again else "visual_uncertainty"

    if priors := [found for found in doubted if found.cause == "contextual_prior"]:
        scene = without(writer, [found for found in doubted if found.cause != "contextual_prior"])
        draft = yield from decode(writer, scene, priors)
    return (yield from writer.check(draft)) if writer.accepts(draft, first) else first


def head(name: str) -> str:
    return name.split()[-1]


def without(writer: Writer, objects: Sequence[Found]) -> Scene:
    patches = [patch for found in objects for patch in found.evidence]
    if not patches:
        return writer.scene
    return writer.scene.showing(masked(writer.scene.pixels, patches, writer.options.mask))


def decode(writer: Writer, scene: Scene, priors: Sequence[Found]) -> Steps[Draft]:
    """Stops wherever the model chooses a prior's first token, and lets VEED choose instead."""
    own_stops = writer.params.stop_token_ids or []
    triggers = [] if writer.constrained else sorted({*writer.first_tokens(priors)} - {*own_stops})
    tokens: list[int] = []
    for round_ in range(MAX_ROUNDS + 1):
        watched = triggers if round_ < MAX_ROUNDS else []
        (result,) = yield [writer.resume(tokens, scene, stop_token_ids=[*own_stops, *watched])]
        if result.choice.stop_reason not in watched:
            return written_on(writer, tokens, Draft.of(result.choice))
        tokens += result.choice.token_ids
        tokens[-1] = yield from veed(writer, scene, tokens)
        if writer.room_after(tokens) <= 0:
            break
    return written_on(writer, tokens, Draft("", "length", None))


def written_on(writer: Writer, tokens: list[int], rest: Draft) -> Draft:
    before = writer.scene.served.tokenizer.decode(tokens, skip_special_tokens=True)
    return writer.bounded(rest._replace(text=before + rest.text)) if tokens else rest


def veed(writer: Writer, scene: Scene, tokens: list[int]) -> Steps[int]:
    """The likeliest token in place of the last, by (1 - alpha) · lens + alpha · model."""
    options, served, before = writer.options, scene.served, tokens[:-1]
    layers, as_published = evidence_layers(served, options), options.method == "llcc"
    word: Any = {"answer_length": len(before), "objects": [(tokens[-1], len(before))]}
    (result,) = yield [scene.force(before, Probe(**word, attention_layers=layers.attention_layers))]
    probe = Probe(
        **word,
        lens_layers=[served.layers * 3 // 4 if as_published else max(layers.lens_layers)],
        lens_norm=not as_published,
        whole_logits_at=int(result.read().attention[0].mean(0).argmax()),
    )
    (result,) = yield [scene.force(before, probe)]
    logits = np.array([1 - options.alpha, options.alpha]) @ result.read().whole_logits
    logits += writer.biases(before, len(logits))
    # An image's placeholder, among others, must not get into a prompt.
    logits[list(served.tokenizer.added_tokens_decoder)] = -np.inf
    return int(logits[: len(served.tokenizer)].argmax())
