"""What a fit minimises, over one answer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_pti.calibration.marks import Marks

SHARPNESS = 2  # A true object counts only where greedy decoding comes near to naming it.
FADE = 0.88  # For each token back from a name, the share of its credit that is left.


@dataclass(frozen=True)
class Weights:
    """In nats of divergence from the plain model."""

    false: float = 22.0  # Against naming an absent object.
    false_again: float = 2.0  # Against each later mention of it.
    true: float = 40.0  # For naming a present one, anywhere in the answer.
    choice: float = 12.0  # For choosing a present one, where some object is named.
    lead_in: float = 0.4  # The share of `false` and `true` for the words that lead to a name.
    repeat: float = 1.5  # Against repeating earlier words.
    verdict: float = 6.0  # For the right one of yes and no.


def loss(
    plain: Tensor, steered: Tensor, marks: Marks, verdict: bool | None, weights: Weights
) -> Tensor:
    """From log-probabilities, [positions, candidates].

    The divergence holds in place all that is not rewarded, the end of the answer included.
    """
    divergence = (steered.exp() * (steered - plain)).sum()
    if verdict is None:
        return divergence + description_cost(plain, steered, marks, weights)
    says_yes = (steered[0].exp() * marks.verdicts).sum()
    return divergence - weights.verdict * (says_yes if verdict else -says_yes)


def description_cost(plain: Tensor, steered: Tensor, marks: Marks, weights: Weights) -> Tensor:
    chances, names, new = steered.exp(), marks.names.long(), ~marks.said

    def by_class(chances: Tensor) -> Tensor:
        return chances.new_zeros(new.shape).scatter_add(1, names, chances)

    def false_and_true(classes: Tensor) -> tuple[Tensor, Tensor]:
        """[positions] each, over first mentions."""
        return (classes * new * marks.absent).sum(1), (classes * new * marks.present).sum(1)

    classes = by_class(chances)
    false, true = false_and_true(classes)
    false_again = (classes * marks.said * marks.absent).sum()

    # An object pays once. Paid at each position, the fit would offer "person" everywhere.
    sharp = by_class((SHARPNESS * steered).softmax(-1)) * new
    covered = (1 - torch.log1p(-sharp.clamp(max=0.999)).sum(0).exp())[marks.present].sum()

    # Naming fewer objects does not lower this term. Telling them apart does.
    plain_false, plain_true = false_and_true(by_class(plain.exp()))
    choosing = (plain_false + plain_true) * (new & marks.present).any(1)
    surprise = -((true + 1e-6) / (true + false + 1e-6)).clamp_min(1e-3).log()

    # The answer is forced, so the cost of turning away before a name is otherwise unseen.
    taken = torch.zeros_like(chances).scatter(1, marks.taken[:, None], 1)
    outcomes = weights.false * plain_false - weights.true * false_and_true(by_class(taken))[1]
    positions = torch.arange(len(taken), device=taken.device)
    ahead = (FADE ** (positions - positions[:, None]).abs()).triu(1) @ outcomes

    return (
        weights.false * false.sum()
        + weights.false_again * false_again
        - weights.true * covered
        + weights.choice * (choosing * surprise).sum()
        + weights.lead_in * ((chances * taken).sum(1) * ahead).sum()
        + weights.repeat * (chances * marks.repeats).sum()
    )
