"""PTI on plain transformers, in float32, one request at a time. It imports none of the product."""

import base64
import io
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
import torch
from photos import MODEL, ONE_TILE
from PIL import Image
from reference import turn
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache

TOKENS = 10
STAND_IN = "<|reserved_special_token_9|>"
DIRECTIONS = {
    "lambda_k_txt": "text.key",
    "lambda_v_txt": "text.value",
    "lambda_k_img": "image.key",
    "lambda_v_img": "image.value",
}


@dataclass
class Answer:
    """Equal answers have the same tokens, and log-probabilities within float32's noise."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]

    def __eq__(self, other):
        same_tokens = (self.prompt, self.tokens) == (other.prompt, other.tokens)
        return same_tokens and self.logprobs == pytest.approx(other.logprobs, abs=1e-3)


class Oracle:
    def __init__(self, vectors_file, model=MODEL):
        self.processor = AutoProcessor.from_pretrained(model)
        self.model = AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32, use_kernels=False
        )
        self.decoder = self.model.get_decoder()
        self.middle = len(self.decoder.layers) // 2 + 1
        self.vectors_file = vectors_file
        self.features = {}

    def prompt(self, messages):
        """The chat's text and images. A literal `<image>` is swapped out while it is expanded."""
        images, chat = [], []
        for message in messages:
            content = []
            for part in message["content"]:
                if part["type"] == "text":
                    content.append(part | {"text": part["text"].replace("<image>", STAND_IN)})
                else:
                    content.append({"type": "image"})
                    data = base64.b64decode(part["image_url"]["url"].split(",")[1])
                    images.append(Image.open(io.BytesIO(data)).convert("RGB"))
            chat.append({"role": message["role"], "content": content})
        return self.processor.apply_chat_template(chat, add_generation_prompt=True), images

    def encode(self, text, images, preprocessing=ONE_TILE):
        return self.processor(text=[text], images=[images], return_tensors="pt", **preprocessing)

    def length(self, messages):
        return self.encode(*self.prompt(messages))["input_ids"].shape[1]

    def answer(self, messages, pti=None, **kwargs):
        return self.complete(*self.prompt(messages), pti, **kwargs)

    def fill(self, inputs, cache):
        """Runs all but the last token. Gives the tokens and the image's rows."""
        ids, image_token = inputs["input_ids"][0], self.model.config.image_token_id
        image_rows = (ids == image_token).nonzero().flatten()
        ids[ids == self.processor.tokenizer.convert_tokens_to_ids(STAND_IN)] = image_token
        embeddings = self.model.get_input_embeddings()(ids)
        embeddings[image_rows] = self.see(inputs)
        self.decoder(inputs_embeds=embeddings[None, :-1], past_key_values=cache)
        return ids, image_rows

    @contextmanager
    def received(self):
        """What each layer receives, and then the final norm."""
        states = []
        with ExitStack() as hooks:
            for module in (*self.decoder.layers, self.decoder.norm):
                hook = module.register_forward_pre_hook(lambda _, x: states.append(x[0][0].clone()))
                hooks.enter_context(hook)
            yield states

    @torch.inference_mode()
    def prefill(self, text, images, pti, preprocessing=ONE_TILE, file=None):
        """The tokens, the image's rows, the edited cache of all but the last, and its states."""
        cache = DynamicCache()
        with self.received() as states:
            ids, image_rows = self.fill(self.encode(text, images, preprocessing), cache)
        directions = load_file(file or self.vectors_file)
        for field, name in DIRECTIONS.items():
            rows = image_rows if name.startswith("image") else [len(ids) - 2]
            for layer, direction in zip(cache.layers, directions[name], strict=True):
                cached = (layer.keys if name.endswith("key") else layer.values)[0]
                strength = (pti or {}).get(field, 0)
                cached[:, rows] = turn(cached[:, rows], direction[:, None], strength)
        return ids, image_rows, cache, states

    @torch.inference_mode()
    def complete(self, text, images, pti, *, forced=(), tokens=TOKENS, **kwargs):
        """Greedy tokens, after any `forced` ones. `pti` gives strengths by their full names."""
        ids, _, cache, _ = self.prefill(text, images, pti, **kwargs)
        answer, feed = Answer([*ids.tolist(), *forced], [], []), [int(ids[-1]), *forced]
        while len(answer.tokens) < tokens:
            logits = self.model(input_ids=torch.tensor([feed]), past_key_values=cache).logits
            logprob, token = logits[0, -1].log_softmax(-1).max(-1)
            answer.tokens.append(int(token))
            answer.logprobs.append(float(logprob))
            feed = [int(token)]
        return answer

    @torch.inference_mode()
    def choices(self, messages, pti, tokens):
        """The log-probabilities before each of `tokens`, and after the last."""
        ids, _, cache, _ = self.prefill(*self.prompt(messages), pti)
        feed = torch.tensor([[ids[-1], *tokens]])
        return self.model(input_ids=feed, past_key_values=cache).logits[0].log_softmax(-1)

    @torch.inference_mode()
    def read(self, messages, answer, words, pti=None, norm=True, **kwargs):
        """For each of `words`, in the text `answer`, what the model did as it began that word."""
        ids, image_rows, cache, states = self.prefill(*self.prompt(messages), pti, **kwargs)
        encode = self.processor.tokenizer.encode
        tokens = encode(answer, add_special_tokens=False)
        self.model.set_attn_implementation({"text_config": "eager"})
        feed = torch.tensor([[ids[-1], *tokens]])
        with self.received() as later:
            output = self.model(input_ids=feed, past_key_values=cache, output_attentions=True)
        self.model.set_attn_implementation({"text_config": "sdpa"})

        rows = torch.stack(states)[:, image_rows]
        lens = self.model.lm_head(self.decoder.norm(rows) if norm else rows).log_softmax(-1)
        row_end = getattr(self.model.model, "image_newline", torch.nan)  # LLaVA-NeXT has one.
        for word in words:
            at = len(encode(answer[: answer.index(f" {word}")], add_special_tokens=False))
            choice = output.logits[0, at].log_softmax(-1)
            last = at + len(encode(f" {word}", add_special_tokens=False))
            yield {
                "position": at,
                "choice": choice,
                "shows_pixels": (rows[0] != row_end).any(1),
                "last_lens": lens[-1].clone(),
                "states": [later[self.middle][last], self.asked_state(messages, word)],
                "logprob": float(choice[tokens[at]]),
                "entropy": float(-(choice.exp() * choice).sum()),
                "attention": torch.stack(
                    [a[0, :, at, image_rows].mean(0) for a in output.attentions]
                ),
                "lens": lens[..., tokens[at]].clone(),
                "lens_tokens": lens.argmax(-1),
            }

    def asked_state(self, messages, word):
        """What the middle layer receives at the word, in a question about it."""
        images = [p for turn in messages for p in turn["content"] if p["type"] == "image_url"]
        question = [*images, {"type": "text", "text": f"Is there a {word}?"}]
        text, pixels = self.prompt([{"role": "user", "content": question}])
        *_, states = self.prefill(text[: text.rindex("?") + 1], pixels, None)
        return states[self.middle][-1]

    def see(self, inputs):
        key = hash(inputs["pixel_values"].numpy().tobytes())
        if key not in self.features:
            output = self.model.model.get_image_features(
                inputs["pixel_values"], inputs["pixel_attention_mask"], return_dict=True
            )
            self.features[key] = output.pooler_output.flatten(0, -2)
        return self.features[key]


class FamilyOracle(Oracle):
    """For any family, through the model's own forward pass."""

    def encode(self, text, images, preprocessing=None):
        return self.processor(
            text=[text], images=[images], add_special_tokens=False, return_tensors="pt"
        )

    def fill(self, inputs, cache):
        ids = inputs["input_ids"]
        if not torch.cuda.is_available():
            # vLLM's CPU backend does not let Gemma's image tokens attend to later ones.
            inputs.pop("token_type_ids", None)
        shorter = {key: x[:, :-1] if x.shape == ids.shape else x for key, x in inputs.items()}
        self.model(**shorter, past_key_values=cache, logits_to_keep=1)
        return ids[0], (ids[0] == self.model.config.image_token_id).nonzero().flatten()
