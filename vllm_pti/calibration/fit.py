"""Fits directions through the serving formula. The model is frozen."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers import DynamicCache

from vllm_pti.calibration.lessons import Lesson
from vllm_pti.calibration.rewards import Rewards
from vllm_pti.files import write_atomically
from vllm_pti.formula import steer
from vllm_pti.local_model import LocalModel

SAVE_EVERY = 20


@dataclass(frozen=True)
class Schedule:
    batch: int = 4
    learning_rate: float = 5e-3
    weight_decay: float = 0.1


def steered_cache(rows: Tensor, is_image: Tensor, directions: Tensor) -> Tensor:
    """The edit, at λ = 1, of `rows` [2 (key, value), layers, kv_heads, tokens, head_dim]."""
    is_text = torch.arange(len(is_image), device=rows.device) == len(is_image) - 1
    image, text = directions.unflatten(0, (2, 2))[..., None, :]
    return steer(steer(rows, text, is_text[:, None].float()), image, is_image[:, None].float())


def answer_logits(
    local: LocalModel, lesson: Lesson, answer: list[int], directions: Tensor
) -> tuple[Tensor, Tensor]:
    """The plain and the steered model's logits for each token of `answer`."""
    inputs = local.encode(lesson.view.image(), lesson.prompt, lesson.system)
    ids, is_image = inputs["input_ids"], local.image_rows(inputs)[:-1]
    feed = torch.cat([ids[:, -1:], ids.new_tensor([answer[:-1]])], dim=1)
    # Tokens 0..N-2. Whatever else has a value for each token is cut with them.
    shorter = {key: x[:, :-1] if x.shape == ids.shape else x for key, x in inputs.items()}
    prefix, rows = local.prefill(shorter)
    plain = local.model(input_ids=feed, past_key_values=prefix).logits[0]

    cache = DynamicCache()
    for layer, (keys, values) in enumerate(steered_cache(rows, is_image, directions).unbind(1)):
        cache.update(keys[None], values[None], layer)
    return plain, local.model(input_ids=feed, past_key_values=cache).logits[0]


def lesson_loss(local: LocalModel, lesson: Lesson, rewards: Rewards, directions: Tensor) -> Tensor:
    """Over the answer's positions, KL(steered ‖ plain) less the steered model's expected reward.

    The divergence holds everything that is not rewarded in place, the end of the answer included.
    """
    tokenizer = local.processor.tokenizer
    answer = tokenizer.encode(lesson.answer, add_special_tokens=False)
    answer += [tokenizer.eos_token_id] * (lesson.complete or not answer)
    plain, steered = answer_logits(local, lesson, answer, directions)
    if lesson.verdict is None:
        reward = rewards.for_description(answer, lesson.view, plain.shape[1])
    else:
        reward = rewards.for_verdict(lesson.verdict, plain.shape[1])
    target = plain.log_softmax(-1, torch.float32).add_(reward.to(plain.device))
    logprobs = steered.log_softmax(-1, torch.float32)
    return (logprobs.exp() * (logprobs - target)).sum()


def fit(
    local: LocalModel,
    lessons: Sequence[Lesson],
    rewards: Rewards,
    shape: tuple[int, ...],
    checkpoint: Path,
    schedule: Schedule,
) -> np.ndarray:
    """One pass over `lessons`, resumed from `checkpoint` if it exists."""
    # At exactly zero, the formula's cosine has no gradient.
    start = 1e-3 * torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    directions = start.to(local.model.device).requires_grad_()
    optimizer = torch.optim.AdamW([directions], weight_decay=schedule.weight_decay)
    done, steps = 0, math.ceil(len(lessons) / schedule.batch)
    if checkpoint.exists():
        done, directions.data, state = torch.load(checkpoint, directions.device, weights_only=True)
        optimizer.load_state_dict(state)

    for step in tqdm(range(done, steps), "Fitting", steps, initial=done):
        warm_up, decay = min(1, (step + 1) / (0.05 * steps)), 1 - step / steps
        optimizer.param_groups[0]["lr"] = schedule.learning_rate * warm_up * decay
        for lesson in lessons[step * schedule.batch : (step + 1) * schedule.batch]:
            lesson_loss(local, lesson, rewards, directions).backward()
        if torch.nn.utils.clip_grad_norm_([directions], 1.0).isfinite():
            optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % SAVE_EVERY == 0 or step + 1 == steps:
            saved = io.BytesIO()
            torch.save((step + 1, directions.data, optimizer.state_dict()), saved)
            write_atomically(checkpoint, saved.getvalue())
    return directions.detach().cpu().numpy()
