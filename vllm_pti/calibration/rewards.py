"""What each possible next token is worth, at every position of an answer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm_pti.calibration.views import View
from vllm_pti.words import ObjectWords

LOOP = 6  # So many tokens, said twice, are a repetition.


@dataclass(frozen=True)
class Weights:
    """In nats."""

    false: float = 6.0  # Against naming an object that is not there.
    true: float = 2.0  # For naming one that is, the first time.
    repeat: float = 0.5  # Against repeating earlier words.
    verdict: float = 1.0  # For the right one of yes and no.


class Rewards:
    def __init__(self, tokenizer: Any, words: ObjectWords, weights: Weights) -> None:
        self.weights, self.categories = weights, set(words.categories.values())

        def spellings(word: str) -> set[tuple[int, ...]]:
            forms = [f" {word}", f" {word.capitalize()}", word.capitalize()]
            return set(map(tuple, tokenizer(forms, add_special_tokens=False)["input_ids"]))

        # A word's earlier tokens, to the tokens that complete it and the category that each names.
        self.endings: dict[tuple[int, ...], dict[int, str | None]] = defaultdict(dict)
        for word, category in words.categories.items():
            for *start, last in spellings(word) if word else ():
                self.endings[tuple(start)][last] = category
        self.longest = max(map(len, self.endings))
        self.verdicts = {
            truth: [tokens[0] for tokens in spellings(word) if len(tokens) == 1]
            for truth, word in ((True, "yes"), (False, "no"))
        }

    def for_description(self, answer: Sequence[int], view: View, vocabulary: int) -> Tensor:
        """[len(answer), vocabulary]. Row t is for the token that follows answer[:t]."""
        rewards = torch.zeros(len(answer), vocabulary)
        worth: dict[str | None, float] = dict.fromkeys(self.categories, -self.weights.false)
        worth |= dict.fromkeys(view.present, self.weights.true) | dict.fromkeys(
            [None, *view.unsure], 0.0
        )
        followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for position, token in enumerate(answer):
            # A longer phrase overrides a shorter one: after "hot", "dog" is no dog.
            names: dict[int, str | None] = {}
            for length in range(min(position, self.longest) + 1):
                names |= self.endings.get(tuple(answer[position - length : position]), {})
            rewards[position, list(names)] = torch.tensor([worth[name] for name in names.values()])
            if names.get(token) in view.present:
                worth[names[token]] = 0.0

            repeats = followers[tuple(answer[max(0, position - LOOP + 1) : position])]
            rewards[position, list(repeats)] -= self.weights.repeat
            repeats.add(token)
        return rewards

    def for_verdict(self, truth: bool, vocabulary: int) -> Tensor:
        """[1, vocabulary], for the first token of the answer to a yes-or-no question."""
        rewards = torch.zeros(1, vocabulary)
        rewards[0, self.verdicts[truth]] = self.weights.verdict
        rewards[0, self.verdicts[not truth]] = -self.weights.verdict
        return rewards
