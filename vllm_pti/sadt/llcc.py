"""The paper's logit-lens consistency check."""

from collections.abc import Callable
from functools import lru_cache
from threading import Lock

import numpy as np

from vllm_pti.errors import PTIError
from vllm_pti.sadt.options import Check

_lock = Lock()  # NLTK's reader seeks in shared files.


def band(layers: int) -> list[int]:
    """The paper's layers 20 to 27 of 32, at another depth."""
    return list(range(layers * 20 // 32, max(layers * 28 // 32, layers * 20 // 32 + 1)))


def need_wordnet(check: Check) -> None:
    try:
        if check.method == "llcc" and check.similarity < 1:
            similarity("dog", "cat")
    except LookupError:
        raise PTIError(
            "sadt.similarity: the server has no WordNet; run `python -m nltk.downloader wordnet` "
            "there, or name its folder in NLTK_DATA, or send 1 to match equal words only",
            "sadt.similarity",
        ) from None


@lru_cache(1 << 16)
def similarity(one: str, other: str) -> float:
    """Wu and Palmer's, between the words' closest senses as nouns."""
    from nltk.corpus import wordnet  # It takes seconds.

    with _lock:
        senses = [wordnet.synsets(word.replace(" ", "_"), "n") for word in (one, other)]
        return max((a.wup_similarity(b) or 0 for a in senses[0] for b in senses[1]), default=0)


def is_invented(
    spellings: set[str],
    attention: np.ndarray,
    lens_tokens: np.ndarray,
    word_of: Callable[[int], str],
    check: Check,
) -> bool | None:
    """None for a word that looks at the image too little to count as an object.

    Both arrays are [layers of the band, patches].
    """
    if attention.sum(1).mean() <= check.attention_threshold:
        return None
    attended = np.argsort(-attention)[:, : check.top_k]
    read = {word_of(token).lower() for token in np.take_along_axis(lens_tokens, attended, 1).flat}
    if read & spellings or check.similarity == 1:
        return not read & spellings
    return all(similarity(a, b) <= check.similarity for a in spellings for b in read)
