"""The paper's check, on cases worked by hand."""

import nltk
import numpy as np
import pytest
from nltk.corpus.util import LazyCorpusLoader

from vllm_pti.errors import PTIError
from vllm_pti.sadt import llcc
from vllm_pti.sadt.options import Check

# Each word's hypernym. Dog to puppy is 2·4 / (4 + 5), and dog to cat 2·3 / (4 + 4).
NOUNS = {"entity": None, "being": "entity", "animal": "being", "dog": "animal", "cat": "animal"}
NOUNS |= {"puppy": "dog"}
VOCABULARY = ["Dog", "puppy", "cat", "the"]


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The only place where NLTK looks."""
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    reader = LazyCorpusLoader("wordnet", nltk.corpus.reader.WordNetCorpusReader, None)
    monkeypatch.setattr(nltk.corpus, "wordnet", reader)
    llcc.similarity.cache_clear()
    return tmp_path


@pytest.fixture
def wordnet(data):
    folder, width = data / "corpora/wordnet", 80
    folder.mkdir(parents=True)
    at = {noun: f"{width * line:08}" for line, noun in enumerate(NOUNS)}
    files = {f"{kind}.{pos}": "" for kind in ("index", "data") for pos in ("adj", "adv", "verb")}
    files |= {f"{pos}.exc": "" for pos in ("adj", "adv", "verb", "noun")} | {"index.sense": ""}
    files["lexnames"] = "00 noun.Tops 1\n"
    files["index.noun"] = "".join(f"{noun} n 1 0 1 0 {at[noun]}\n" for noun in NOUNS)
    pointers = {noun: f"001 @ {at[up]} n 0000" if up else "000" for noun, up in NOUNS.items()}
    lines = (f"{at[noun]} 00 n 01 {noun} 0 {pointers[noun]} | " for noun in NOUNS)
    files["data.noun"] = "".join(line.ljust(width - 1) + "\n" for line in lines)
    for name, content in files.items():
        (folder / name).write_text(content)


@pytest.mark.parametrize(
    "read, options, invented",
    [
        ("Dog", {}, False),
        ("puppy", {}, False),
        ("cat", {}, True),
        ("the", {}, True),
        ("cat", {"similarity": 0.7}, False),
        ("puppy", {"similarity": 1}, True),
        ("Dog", {"top_k": 2}, True),
        ("the", {"attention_threshold": 0.25}, None),
    ],
)
def test_a_word_is_real_if_an_attended_patch_reads_like_it(wordnet, read, options, invented):
    attention = np.array([[0.1, 0.05, 0.03, 0.02], [0.01, 0.04, 0.05, 0.1]])
    # A dog lies in each layer's fourth patch by attention, and `read` in one layer's third.
    lens = np.array([[3, 3, 3, 0], [0, VOCABULARY.index(read), 3, 3]])
    check = Check(method="llcc", **options)
    assert llcc.is_invented({"dog"}, attention, lens, VOCABULARY.__getitem__, check) is invented


def test_without_wordnet_the_refusal_names_the_cure(data):
    llcc.need_wordnet(Check(method="llcc", similarity=1))
    with pytest.raises(PTIError, match="NLTK_DATA"):
        llcc.need_wordnet(Check(method="llcc"))


def test_the_band_is_the_papers():
    assert llcc.band(32) == list(range(20, 28))
    assert all(llcc.band(depth) and llcc.band(depth)[-1] < depth for depth in range(1, 100))
