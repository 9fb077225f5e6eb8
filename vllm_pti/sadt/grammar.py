"""Finds the nouns of an English sentence, and which of them it denies."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

TOKEN = re.compile(r"n't\b|'s\b|[^\W_]+?(?=n't\b)|[^\W_]+(?:-[^\W_]+)*|[^\s_*#`]", re.I)
SENTENCE = re.compile(r"[^.!?\n]+")
BEFORE_A_NOUN = {"DT", "PRP$", "POS", "CD", "JJ", "JJR", "JJS", "VBN"}
AUXILIARIES = {"is", "are", "be", "has", "have", "do", "does"}
DENIALS = {"no", "not", "n't", "without", "neither", "nor", "never", "cannot", "zero"}
DENIALS |= {"absence", "devoid", "lack", "lacks", "lacking"}
DENIED_AFTER = re.compile(
    r"(?:is|are|was|were|can|ca) (?:(?:not|n't) (?:be )?(?:visible|present|shown|seen)|absent)\b"
)
# Their nouns are not in the picture: the camera that a person looks at is the one that took it.
IDIOM = re.compile(
    r"\b(?:(?:at|(?<!next )to|towards?|from|into|faces?|facing) the camera|camera(?:'s)? angle"
    r"|bird'?s[- ]eye[- ](?:view|perspective)|middle ground|(?:ground|street) level"
    r"|wear and tear)\b",
    re.I,
)


@cache
def english() -> Any:
    """It takes seconds to import, which a server that is never asked to check need not spend."""
    import textblob.en.inflect

    len(textblob.en.lexicon)  # It fills itself at first use.
    return textblob.en


@dataclass
class Word:
    text: str  # In lower case.
    tag: str  # From the Penn Treebank's.
    start: int
    end: int
    denied: bool = False  # Or part of an idiom.

    @property
    def is_noun(self) -> bool:
        return self.tag.startswith("NN")

    @property
    def singular(self) -> str:
        if self.tag != "NNS":
            return self.text
        text, lexicon = self.text, english().lexicon
        stems = [text.removesuffix("s"), re.sub("ies$", "y", text), text.removesuffix("es")]
        stems.append(english().inflect.singularize(text))
        known = (stem for tag in ("NN", "VB") for stem in stems if lexicon.get(stem) == tag)
        return next(known, text if text in lexicon else stems[-1])


def sentences(text: str) -> Iterator[list[Word]]:
    text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    for sentence in SENTENCE.finditer(text):
        tokens = list(TOKEN.finditer(text, *sentence.span()))
        tagged = english().parser.find_tags([token[0].lower() for token in tokens])
        words = [Word(w, tag, *t.span()) for (w, tag), t in zip(tagged, tokens, strict=True)]
        retag(words)
        mark_denials(words)
        spans = (range(*idiom.span()) for idiom in IDIOM.finditer(text, *sentence.span()))
        idioms = set[int]().union(*spans)
        for word in words:
            word.denied |= word.start in idioms
        if words:
            yield words


def retag(words: list[Word]) -> None:
    """The tagger gives a word its commonest tag, which for "sink" or "bear" is a verb's."""
    edge = Word("", ",", 0, 0)
    padded, one = [edge, *words, edge, edge], False
    alone = sum(word.text[0].isalpha() for word in words) == 1
    for before, word, after, later in zip(padded, words, padded[2:], padded[3:], strict=False):
        described = before.tag in BEFORE_A_NOUN and before.text != "that"
        described |= before.text in ("of", "with")
        opens, closes = (not w.text.isalpha() or w.tag == "CC" for w in (before, after))
        if not word.text[0].isalpha():
            word.tag = "," if word.is_noun else word.tag
        elif word.text in AUXILIARIES:
            pass
        elif word.tag in ("VB", "VBP"):
            word.tag = "NN" if described or opens or before.tag == "NN" else word.tag
        elif word.tag == "VBZ":
            could_be = described or (closes and (opens or before.is_noun))
            word.tag = "NNS" if could_be and after.tag != "DT" else "VBZ"
        elif word.tag in ("JJ", "VBG", "VBD", "MD", "FW"):
            goes_on = after.is_noun or after.tag in ("JJ", "VB", "VBN", "CC") or after.text == ","
            goes_on |= word.tag == "JJ" and after.tag == "VBG" and later.is_noun  # "Cutting board".
            goes_on |= word.tag == "VBG" and after.text in ("a", "an")  # "On the left wearing a".
            word.tag = "NN" if alone or (described and not goes_on) else word.tag
        if word.tag == "NNS" and before.tag == "NN" and (one or after.tag in ("DT", "PRP$")):
            word.tag = "VBZ"  # "A woman drinks", "the boy hands her".
        one = word.text in ("a", "an") or (one and word.tag in ("JJ", "NN", "VBN"))


def mark_denials(words: list[Word]) -> None:
    """A denial reaches over a list of nouns, but not past a preposition or into a new clause."""
    denying = named = False
    for index, word in enumerate(words):
        before = words[index - 1].text if index else ""
        if word.text in DENIALS:
            denying, named = True, False
        elif word.is_noun:
            word.denied, named = denying, True
            word.denied |= bool(
                DENIED_AFTER.match(" ".join(w.text for w in words[index + 1 : index + 5]))
            )
        elif (
            (word.tag in ("IN", "TO") and word.text != "of" and (named or word.tag == "IN"))
            or word.text in ("but", "only", "just", "however", "except", ";", "the")
            or (named and word.tag in ("VBZ", "VBP", "VBD", "EX", "PRP", "WDT"))
            or (word.text in ("a", "an") and before in (",", "and"))
        ):
            denying = False


def noun_runs(words: list[Word]) -> Iterator[list[Word]]:
    """Nouns side by side, which may be one compound. A plural ends one."""
    for is_noun, group in groupby(words, lambda word: word.is_noun):
        run: list[Word] = []
        for word in group if is_noun else ():
            run.append(word)
            if word.tag == "NNS":
                yield run
                run = []
        if run:
            yield run


def is_foreign(words: list[Word]) -> bool:
    spelt = [word.text for word in words if word.text.isalpha()]
    letters = "".join(spelt)
    unknown = sum(english().lexicon.get(text, "FW") == "FW" for text in spelt)
    non_latin = sum(letter > "\u024f" for letter in letters)
    return non_latin > 0.3 * len(letters) or (unknown >= 2 and unknown >= 0.5 * len(spelt))
