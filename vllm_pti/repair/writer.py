"""Has the model write more of an answer, within the limits of the request that began it."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from vllm import CompletionOutput, SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_pti.engine.limits import MAX_BIASES
from vllm_pti.order import KEY
from vllm_pti.repair import sentences
from vllm_pti.sadt.detect import detect
from vllm_pti.sadt.options import Repair
from vllm_pti.sadt.report import Found, Report, Verdict
from vllm_pti.sadt.scene import Call, Scene, Steps
from vllm_pti.words import plurals

BAN = -100.0


class Draft(NamedTuple):
    text: str
    finish_reason: str | None
    stop_reason: int | str | None

    @classmethod
    def of(cls, choice: CompletionOutput, before: str = "") -> Draft:
        return cls(before + choice.text, choice.finish_reason, choice.stop_reason)


class Checked(NamedTuple):
    draft: Draft
    report: Report

    @property
    def doubts(self) -> int:
        return len({found.name for found in self.report.doubted})


@dataclass
class Writer:
    scene: Scene
    params: SamplingParams
    index: int  # Of the choice.
    options: Repair
    # A name keeps its first verdict, so that a repair cannot slip a doubted object back in.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    banned: dict[int, float] = field(default_factory=dict)

    @property
    def constrained(self) -> bool:
        """vLLM starts a grammar at the first token that it generates, so none can be resumed."""
        return self.params.structured_outputs is not None

    def is_structured(self, checked: Checked) -> bool:
        return self.constrained or any(found.path for found in checked.report.objects)

    def accepts(self, draft: Draft, first: Checked) -> bool:
        """Not nothing, and not JSON that is cut off where the first was whole."""
        breaks = draft.finish_reason == "length" != first.draft.finish_reason
        return bool(draft.text.strip()) and not (breaks and self.is_structured(first))

    def tokens(self, text: str) -> list[int]:
        return self.scene.written(text).tokens if text else []

    def room_after(self, tokens: Sequence[int]) -> int:
        return (
            self.params.max_tokens or self.scene.served.config.model_config.max_model_len
        ) - len(tokens)

    def check(self, draft: Draft, tokens: list[int] | None = None) -> Steps[Checked]:
        report = yield from detect(self.scene, draft.text, tokens, self.options, self.verdicts)
        return Checked(draft, report)

    def first_tokens(self, objects: Iterable[Found]) -> list[int]:
        words = {word for found in objects for word in (found.text.lower(), found.name.lower())}
        words |= {plural for word in words for plural in plurals(word)}
        forms = (space + form for w in words for form in (w, w.capitalize()) for space in ("", " "))
        tokenizer = self.scene.served.tokenizer
        firsts = {ids[0] for ids in tokenizer(sorted(forms), add_special_tokens=False).input_ids}
        return sorted(token for token in firsts if tokenizer.decode([token]).strip().isalnum())

    def ban(self, objects: Iterable[Found]) -> None:
        """By the first token. `bad_words` bans the last, and gets the word misspelt instead."""
        tokenizer, tokens = self.scene.served.tokenizer, self.first_tokens(objects)
        if self.constrained:  # With few choices left, the model spells the word in smaller pieces.
            words = map(tokenizer.decode, tokens)
            starts = {word[:end] for word in words for end in range(1, len(word))} - {" "}
            pieces = (tokenizer.encode(start, add_special_tokens=False) for start in starts)
            tokens += [ids[0] for ids in pieces if len(ids) == 1]
        self.banned |= dict.fromkeys(tokens, BAN)

    def biases(self, before: list[int], vocabulary: int) -> np.ndarray:
        """What the request adds to each token's logit after `before`."""
        params, biases = deepcopy(self.params), np.zeros(vocabulary)
        if params.allowed_token_ids:
            biases[:] = -np.inf
            biases[params.allowed_token_ids] = 0
        for token, bias in (params.logit_bias or {}).items():
            biases[token] += bias
        params.update_from_tokenizer(self.scene.served.tokenizer)
        for *lead, last in params.bad_words_token_ids or ():
            if before[len(before) - len(lead) :] == lead:
                biases[last] = -np.inf
        return biases

    def resume(self, tokens: list[int], scene: Scene | None = None, **changes: Any) -> Call:
        params = deepcopy(self.params)
        # A ban that finds no room costs a round: the check that follows still flags its object.
        own = params.logit_bias or {}
        bans = islice(self.banned.items(), max(0, MAX_BIASES - len(own)))
        params.logit_bias = own | dict(bans) or None
        (params.extra_args or {}).pop(KEY, None)  # The scene says how it is steered.
        params.n, params.output_kind = 1, RequestOutputKind.FINAL_ONLY
        params.logprobs = params.prompt_logprobs = None
        params.seed = None if params.seed is None else params.seed + self.index  # As vLLM does.
        params.max_tokens = max(1, self.room_after(tokens))
        params.min_tokens = max(0, params.min_tokens - len(tokens))
        for name, value in changes.items():
            setattr(params, name, value)
        return (scene or self.scene).resume(tokens, params)

    def bounded(self, draft: Draft) -> Draft:
        """Pieces that each kept to `stop` and `max_tokens` may not, once they are joined."""
        for stop in self.params.stop or ():
            if (at := draft.text.find(stop)) >= 0:
                at += len(stop) * self.params.include_stop_str_in_output
                draft = Draft(draft.text[:at], "stop", stop)
        while self.room_after(self.tokens(draft.text)) < 0:
            *whole, _ = sentences.split(draft.text)
            draft = Draft("".join(whole) or draft.text[:-1], "length", None)
        return draft
