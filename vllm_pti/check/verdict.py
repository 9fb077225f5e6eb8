"""Holds what an engine did against the formula, and against transformers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vllm_pti.check.evidence import OTHER, PLAIN, QUESTION, STEERED, Answer, Evidence, picture
from vllm_pti.engine.layers import FP8
from vllm_pti.errors import PTIError
from vllm_pti.formula import edited
from vllm_pti.local_model import LocalModel
from vllm_pti.strengths import Strengths

STOCK = "Plain logits, against transformers"


class Finding(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit  # Not for a NaN.


class Reference:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, config = evidence, evidence.config
        model = config.model_config
        self.local = LocalModel(
            model.model,
            model.get_multimodal_config().mm_processor_kwargs or {},
            str(model.dtype).removeprefix("torch."),
            gpu=config.parallel_config.world_size == 1,  # Or else it may not fit on one.
        )
        self.inputs = self.local.encode(picture(), QUESTION)
        if self.inputs["input_ids"][0].tolist() != evidence.alone[0][1].prompt_token_ids:
            raise PTIError("vLLM and transformers make different prompts of one chat and image.")
        self.opened = self.local.open_answer(self.inputs, [0])
        stored = FP8.get(config.cache_config.cache_dtype, model.dtype)
        self.eps = max(torch.finfo(dtype).eps for dtype in (stored, model.dtype))  # type: ignore[arg-type]

    def directions(self, strengths: Strengths) -> Tensor:
        return torch.from_numpy(self.evidence.vectors.scaled(strengths))

    def row_errors(self) -> tuple[float, float]:
        """The worst head's against transformers, and the worst edited row's against the formula."""
        theirs, is_image = self.opened.rows.float().cpu(), self.opened.is_image.cpu()
        directions, read, written, heads = self.directions(STEERED), [], [], set()
        for plain, steered in zip(*self.evidence.rows.values(), strict=True):
            heads.update(plain)
            for name, rows in plain.items():
                layer, head = map(int, name.split("."))
                held = ~rows.isnan().all(-1)
                # By direction alone, since a float8 cache is scaled.
                apart = normalize(rows, dim=-1) - normalize(theirs[:, layer, head], dim=-1)
                read.append(apart.norm(dim=-1)[held].mean())
                expected = edited(rows, is_image, directions[:, layer, head])
                shares = (steered[name] - expected).norm(dim=-1) / rows.norm(dim=-1).clamp_min(1e-6)
                written.append(shares[held].max())
        if len(heads) != theirs.shape[1] * theirs.shape[2]:
            raise PTIError("Some of the model's layers or KV heads are not edited at all.")
        return float(torch.stack(read).max()), float(torch.stack(written).max())

    @torch.inference_mode()
    def logit_errors(self, answer: Answer) -> tuple[float, float]:
        """In nats: from the model with the answer's strengths, and from the nearest with others."""
        own, (choice,) = answer[0], answer[1].outputs
        opened = self.local.open_answer(self.inputs, list(choice.token_ids))
        steps: Any = enumerate(choice.logprobs or ())
        top = [(at, token, one.logprob) for at, step in steps for token, one in step.items()]
        at, tokens, logprobs = map(torch.tensor, zip(*top, strict=True))
        errors = {}
        for strengths in (PLAIN, STEERED, OTHER):
            inputs = opened.inputs(self.directions(strengths).to(opened.rows.device))
            theirs = self.local.model(**inputs).logits[0].log_softmax(-1, torch.float32).cpu()
            errors[strengths] = float((theirs[at, tokens] - logprobs).abs().mean())
        return errors.pop(own), min(errors.values())


def findings(evidence: Evidence) -> Iterator[Finding]:
    reference = Reference(evidence)
    read, written = reference.row_errors()
    yield Finding("Cached rows, against transformers", read, min(0.5, 0.02 + 64 * reference.eps))
    yield Finding("Edited rows, against the formula", written, 0.01 + reference.eps)

    def worst(name: str, answers: list[Answer], noise: float) -> Finding:
        """An answer must also be twice as near to its own strengths as to any others."""
        errors = map(reference.logit_errors, answers)
        each = (Finding(name, error, min(noise, other / 2)) for error, other in errors)
        return max(each, key=lambda found: (not found.passed, found.error))

    plain, steered = evidence.alone
    yield (stock := worst(STOCK, [plain], 0.02 + 32 * reference.eps))
    noise = 0.002 + 4 * min(stock.error, stock.limit)
    yield worst("Steered logits, against transformers", [steered], noise)
    yield worst("Mixed requests on one cached image", evidence.together, noise)
