"""What each likely next token would do, at every position of an answer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_pti.calibration.views import View
from vllm_pti.words import ObjectWords

LOOP = 5  # So many tokens, said twice, are a repetition.


class Marks(NamedTuple):
    """Row t is for the token that follows answer[:t]. The last class stands for no object."""

    taken: Tensor  # [positions]: the candidate that the answer went on with.
    names: Tensor  # [positions, candidates]: the class whose name the candidate completes.
    repeats: Tensor  # Bool [positions, candidates].
    said: Tensor  # Bool [positions, classes]: named already.
    present: Tensor  # Bool [classes].
    absent: Tensor  # Bool [classes].
    verdicts: Tensor  # [candidates]: 1 for yes, -1 for no, else 0.


class Marker:
    def __init__(self, tokenizer: Any, words: ObjectWords) -> None:
        self.classes = [*sorted(set(filter(None, words.categories.values()))), None]

        def spellings(word: str) -> list[list[int]]:
            forms = [f" {word}", f" {word.capitalize()}", word.capitalize()]
            return tokenizer(forms, add_special_tokens=False)["input_ids"]

        # A word's earlier tokens, to the tokens that complete it and the class that each names.
        self.endings: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        for word, category in words.categories.items():
            for *start, last in spellings(word) if word else ():
                self.endings[tuple(start)][last] = self.classes.index(category)
        self.longest = max(map(len, self.endings))
        self.verdicts = {
            tokens[0]: sign
            for word, sign in (("yes", 1), ("no", -1))
            for tokens in spellings(word)
            if len(tokens) == 1
        }

    def mark(self, answer: Sequence[int], candidates: Sequence[int], view: View) -> Marks:
        """`candidates` are token ids, and include the answer's."""
        column = {token: index for index, token in enumerate(candidates)}
        alone = [self.endings[()].get(token, len(self.classes) - 1) for token in candidates]
        names = torch.tensor(alone, dtype=torch.int16).repeat(len(answer), 1)
        repeats = torch.zeros_like(names, dtype=torch.bool)
        said = torch.zeros(len(answer), len(self.classes), dtype=torch.bool)
        followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position, token in enumerate(answer):
            # A longer phrase overrides a shorter one: after "hot", "dog" is no dog.
            for length in range(1, min(position, self.longest) + 1):
                endings = self.endings.get(tuple(answer[position - length : position]), {})
                for last in endings.keys() & column.keys():
                    names[position, column[last]] = endings[last]
            said[position + 1 :, int(names[position, column[token]])] = True
            earlier = followers[tuple(answer[max(0, position - LOOP + 1) : position])]
            repeats[position, earlier] = True
            earlier.append(column[token])

        possible = {None, *view.present, *view.unsure}
        return Marks(
            taken=torch.tensor([column[token] for token in answer]),
            names=names,
            repeats=repeats,
            said=said,
            present=torch.tensor([name in view.present for name in self.classes]),
            absent=torch.tensor([name not in possible for name in self.classes]),
            verdicts=torch.tensor([self.verdicts.get(token, 0) for token in candidates]),
        )
