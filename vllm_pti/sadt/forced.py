"""A text as the tokens that are forced through the model."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from vllm_pti.errors import PTIError


class Forced(NamedTuple):
    text: str
    tokens: list[int]
    starts: list[int]  # Of each token, in `text`. Those outside it are before or past its ends.

    @classmethod
    def written(cls, text: str, prompt: list[int], tokenizer: Any) -> Forced:
        """Any text, tokenised as the model would have written it after `prompt`."""
        lead = ": " if tokenizer.decode(prompt[-1:]).endswith(":") and text[:1] != " " else ""
        encoded = tokenizer(
            lead + text.encode(errors="replace").decode(),  # A lone surrogate becomes one "?".
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
        )
        first = len(lead[:1])
        starts = [start - len(lead) for start, _ in encoded["offset_mapping"]]
        return cls(text, encoded["input_ids"][first:], starts[first:])

    @classmethod
    def generated(cls, text: str, tokens: list[int], tokenizer: Any) -> Forced:
        """`text` may be only a part of what `tokens` say, after reasoning or before a stop."""
        for skip_special_tokens in (True, False):
            stream = DecodeStream(skip_special_tokens=skip_special_tokens)
            pieces = [stream.step(tokenizer.backend_tokenizer, token) or "" for token in tokens]
            # vLLM ends a text that was cut off inside a character with U+FFFD.
            core = text.rstrip("\ufffd").strip()
            if (found := "".join(pieces).rfind(core)) >= 0:
                starts = accumulate(map(len, pieces[:-1]), initial=text.find(core) - found)
                return cls(text, tokens, list(starts))
        raise PTIError("sadt: the answer's text cannot be traced to its tokens", "sadt")

    def token_at(self, offset: int) -> int:
        """The index of the first token with a part of that character."""
        return bisect_left(self.starts, self.starts[max(1, bisect_right(self.starts, offset)) - 1])
