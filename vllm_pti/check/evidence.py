"""Has an engine answer one question in several ways, and keeps what it did."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from safetensors.torch import load
from torch import Tensor
from vllm import LLM, EngineArgs, RequestOutput, SamplingParams
from vllm.config import VllmConfig

from vllm_pti.catalog import DEFAULT
from vllm_pti.engine.startup import cache_shape, check_engine
from vllm_pti.errors import PTIError
from vllm_pti.offline import engine_args
from vllm_pti.order import Order
from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors, unit_heads

# It is longer than a block, so that the image's blocks are published, shared and copied.
QUESTION = "Describe this image. " + "Say what you see, and where it is. " * 14
PLAIN = Strengths.both(0.0, 0.0)
STEERED = Strengths(lambda_k_img=0.3, lambda_v_img=0.9, lambda_k_txt=0.5, lambda_v_txt=0.7)
OTHER = Strengths(lambda_k_img=0.8, lambda_v_img=0.1, lambda_k_txt=0.1, lambda_v_txt=2.0)

type Rows = dict[str, Tensor]  # One rank's, as the worker gives them.
type Answer = tuple[Strengths, RequestOutput]


@dataclass
class Evidence:
    config: VllmConfig
    vectors: Vectors
    rows: dict[Strengths, list[Rows]]
    alone: list[Answer]  # Each on an empty cache. The plain one is first.
    together: list[Answer]


def picture() -> Image.Image:
    size = 512, 384
    fractal = Image.effect_mandelbrot(size, (-2, -1.1, 0.9, 1.1), 24)
    shades = (make("L").resize(size) for make in (Image.linear_gradient, Image.radial_gradient))
    return Image.merge("RGB", [fractal, *shades])


def gather(args: EngineArgs) -> Evidence:
    """With random directions, so that the model needs no vectors file."""
    if args.nnodes > 1:
        raise PTIError("check runs on one machine: leave out --nnodes.")
    shape = cache_shape(args.create_model_config())
    directions = unit_heads(np.random.default_rng(0).normal(size=(4, *shape)))
    vectors = Vectors(directions, Metadata(model=args.model))
    with TemporaryDirectory() as folder:
        vectors.save(file := Path(folder, "random"))
        # Data-parallel engines are copies of one another.
        args = replace(args, **engine_args(file), data_parallel_size=1, data_parallel_size_local=1)
        check_engine(replace(args).create_engine_config())  # That changes its arguments.
        try:
            llm = LLM.from_engine_args(args)
        except RuntimeError as error:
            raise PTIError("The engine did not start. Its log, above, says why.") from error
    try:
        return question(llm, vectors)
    finally:
        llm.llm_engine.engine_core.shutdown()


def question(llm: LLM, vectors: Vectors) -> Evidence:
    content = [{"type": "image_pil", "image_pil": picture()}, {"type": "text", "text": QUESTION}]
    chat: list = [{"role": "user", "content": content}]
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=5, ignore_eos=True)

    def ordered(strengths: Strengths, params: SamplingParams) -> SamplingParams:
        return Order(vectors=DEFAULT, strengths=strengths).attach(params)

    def answers(*mix: Strengths) -> list[Answer]:
        params = [greedy if one is PLAIN else ordered(one, greedy) for one in mix]
        return list(zip(mix, llm.chat([chat] * len(mix), params, use_tqdm=False), strict=True))

    evidence = Evidence(llm.llm_engine.vllm_config, vectors, {}, [], [])
    for strengths in (PLAIN, STEERED):
        llm.reset_prefix_cache()
        llm.chat(chat, ordered(strengths, SamplingParams(max_tokens=1)), use_tqdm=False)
        evidence.rows[strengths] = list(map(load, llm.collective_rpc("pti_edited_rows")))
        llm.reset_prefix_cache()
        evidence.alone += answers(strengths)
    evidence.together = answers(OTHER, PLAIN, STEERED, STEERED) + answers(PLAIN)
    return evidence
