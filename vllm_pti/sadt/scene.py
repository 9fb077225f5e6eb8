"""A chat's prompt and images, and the engine requests that are made about them."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.config import VllmConfig
from vllm.renderers import ChatParams

from vllm_pti.catalog import Steering
from vllm_pti.detector import Detector
from vllm_pti.errors import PTIError
from vllm_pti.order import Order
from vllm_pti.sadt.asking import AFTER_NAME
from vllm_pti.sadt.forced import Forced
from vllm_pti.sadt.geometry import LAYOUTS, Placeholder
from vllm_pti.sadt.probe import PROBE_KEY, Probe, Reading

# Prompts have been through the chat template, which wrote any special tokens.
TOKENIZATION = {"add_special_tokens": False}
TOP_TOKENS = 20


class Call(NamedTuple):
    prompt: dict[str, Any]  # As `LLM.generate` takes one.
    params: SamplingParams

    @property
    def probe_id(self) -> str | None:
        return (self.params.extra_args or {}).get(PROBE_KEY, {}).get("id")


class Result(NamedTuple):
    output: RequestOutput
    probed: bool = False
    reading: bytes | None = None

    @classmethod
    def of_probe(cls, output: RequestOutput, by_rank: Iterable[bytes | None]) -> Result:
        return cls(output, True, next(filter(None, by_rank), None))

    @property
    def choice(self) -> CompletionOutput:
        (choice,) = self.output.outputs
        if choice.finish_reason == "error" and isinstance(choice.stop_reason, str):
            raise PTIError(choice.stop_reason, "sadt")
        if choice.finish_reason not in ("stop", "length", "repetition"):
            raise RuntimeError(f"sadt: the engine ended a request with {choice.finish_reason}")
        return choice

    def read(self) -> Reading:
        if self.choice and self.reading is None:
            raise RuntimeError("sadt: the engine kept no reading of the answer; see its log")
        return Reading.load(self.reading or b"")


# Work that needs the engine. The server and `vllm.LLM` each run the calls in their own way.
type Steps[T] = Generator[list[Call], list[Result], T]


def advance[T](steps: Steps[T], results: Any) -> list[Call] | T:
    """The next calls, or the outcome. `results` is None at first."""
    try:
        return steps.send(results)
    except StopIteration as end:
        return end.value


@dataclass
class Served:
    config: VllmConfig
    renderer: Any
    detector: Detector | None
    template: ChatParams = field(default_factory=ChatParams)

    def check(self) -> None:
        kind, parallel = self.config.model_config.hf_config.model_type, self.config.parallel_config
        if kind not in LAYOUTS:
            raise PTIError(f"sadt: it works on {', '.join(LAYOUTS)} models, not {kind}", "sadt")
        if parallel.use_ubatching:
            raise PTIError("sadt: it does not work with --enable-dbo or --ubatch-size", "sadt")
        if self.config.model_config.max_logprobs in range(TOP_TOKENS):
            raise PTIError(f"sadt: it needs --max-logprobs {TOP_TOKENS} or more", "sadt")

    @property
    def layers(self) -> int:
        return self.config.model_config.get_total_num_hidden_layers()

    @property
    def tokenizer(self) -> Any:
        return self.renderer.get_tokenizer()

    def render(self, messages: list[Any]) -> dict[str, Any]:
        plain = {"add_generation_prompt": True, "tokenize": False, "tools": None, "documents": None}
        kwargs = self.template.chat_template_kwargs | plain
        params = replace(self.template, chat_template_kwargs=kwargs)
        return self.renderer.render_messages(messages, params)[1]


@dataclass
class Scene:
    served: Served
    prompt: dict[str, Any]  # Tokenised, with one placeholder token for each image.
    steering: Steering | None

    def __post_init__(self) -> None:
        self.images = (self.prompt.get("multi_modal_data") or {}).get("image", [])
        if not len(self.images):
            raise PTIError("sadt: the messages have no image to check against", "messages")
        self.pixels = [getattr(image, "media", image) for image in self.images]
        if not all(isinstance(image, Image.Image) for image in self.pixels):
            raise PTIError("sadt: send each image itself, not its uuid or embeddings", "messages")
        # The cache salt, the preprocessing and the images' ids.
        own = ("prompt", "prompt_token_ids", "prompt_token_offsets")
        self.shared = {key: value for key, value in self.prompt.items() if key not in own}

    def written(self, text: str) -> Forced:
        return Forced.written(text, self.prompt["prompt_token_ids"], self.served.tokenizer)

    def showing(self, images: list[Image.Image]) -> Scene:
        """With other images of the same sizes. The old ones' ids would bring those back."""
        data = self.prompt["multi_modal_data"] | {"image": images}
        prompt = self.prompt | {"multi_modal_data": data}
        prompt.pop("multi_modal_uuids", None)
        return replace(self, prompt=prompt)

    def force(self, answer: list[int], probe: Probe) -> Call:
        extra_args = {PROBE_KEY: probe.model_dump()}
        return self.resume(answer, SamplingParams(max_tokens=1, extra_args=extra_args))

    def resume(self, answer: list[int], params: SamplingParams) -> Call:
        """Goes on from the start of an answer, steered as the whole of it would be."""
        if self.steering and self.steering.steers:
            params = Order(**dict(self.steering), answer_length=len(answer)).attach(params)
        tokens = [*self.prompt["prompt_token_ids"], *answer]
        return Call(self.shared | {"prompt_token_ids": tokens}, params)

    def ask(self, question: str, with_state: bool) -> Call:
        """About the images alone, and unsteered."""
        content = [{"type": "image_pil", "image_pil": image} for image in self.images]
        content.append({"type": "text", "text": question})
        rendered = self.served.render([{"role": "user", "content": content}])
        prompt = self.shared | rendered
        if uuids := self.prompt.get("multi_modal_uuids"):
            prompt["multi_modal_uuids"] = {"image": uuids["image"]}
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=TOP_TOKENS)
        if with_state:
            rest = rendered["prompt"][rendered["prompt"].rindex(AFTER_NAME) :]
            probe = Probe(states=[len(self.served.tokenizer.encode(rest, **TOKENIZATION))])
            params.extra_args = {PROBE_KEY: probe.model_dump()}
        return Call(prompt, params)

    def patches(self, reading: Reading, tokens: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each patch's image and box. `tokens` are the prompt as the engine had it."""
        served, kwargs = self.served, self.prompt.get("mm_processor_kwargs") or {}
        layout = LAYOUTS[served.config.model_config.hf_config.model_type]
        processor = served.renderer.get_mm_processor().info.get_hf_processor(**kwargs)
        boxes = []
        for image, (start, stop, count) in zip(self.pixels, reading.images.tolist(), strict=True):
            size, text = (
                ImageOps.exif_transpose(image).size,
                served.tokenizer.decode(tokens[start:stop]),
            )
            boxes.append(layout(Placeholder(*size, count, text), processor))
            if len(boxes[-1]) != count:
                raise PTIError(
                    f"sadt: the places of an image's {count} tokens are not known", "sadt"
                )
        return np.repeat(range(len(boxes)), reading.images[:, 2]), np.concatenate(boxes)
