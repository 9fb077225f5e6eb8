"""Cutting prose into sentences, and filling or closing the gaps in it."""

import random

import pytest
from vllm import CompletionOutput

from vllm_pti.repair.rewrite import fill, gist
from vllm_pti.repair.sentences import gaps, splice, split


@pytest.mark.parametrize(
    "sentences",
    [
        [" A dog sits.", " A cat naps!", "  Why?\n"],
        ["### Objects:", "\n1. **Dog**: 2.5 feet tall.", " Brown, too.", "\n\n2. Cat"],
        ['A sign reads "Stop. Go."', " Mr. Lee (a chef. Tall) waits, e.g. Monday."],
        ["A cup stands there. It is red.", " The table is bare.", "\nIt rains."],
        ['A 5" nail.', "\nA saw."],
    ],
)
def test_sentences(sentences):
    assert split("".join(sentences)) == sentences


@pytest.mark.parametrize(
    "text, new, expected",
    [
        (" A dog. A cat.", "", " A cat."),
        ("Hi.\n\nA dog. A cat.", "", "Hi.\n\nA cat."),
        ("Hi.\n- A dog.\n  - A dog.\n- A cat.", "", "Hi.\n- A cat."),
        ("Hi.\n\nA dog. A cat.", "\n\nA cow.", "Hi.\n\nA cow. A cat."),
        ("A cat. A dog.", "", "A cat."),
    ],
)
def test_a_gap_keeps_the_layout_around_it(text, new, expected):
    sentences = split(text)
    (gap,) = gaps(sentences, [at for at in range(len(text)) if text.startswith("dog", at)])
    assert splice(sentences, {gap: new}) == expected


def test_whatever_is_dropped_the_rest_stays_whole_and_in_order():
    rng = random.Random(0)
    for _ in range(500):
        parts = rng.choices(["Ab", "x", ".", ". ", "\n", " ", '"', "(", "1", "It ", "é"], k=30)
        sentences = split(text := "".join(parts))
        assert "".join(sentences) == text == splice(sentences, {})
        runs = gaps(sentences, offsets := rng.sample(range(len(text)), 2))
        start, kept = 0, ""
        for sentence in sentences:
            kept += "" if {*offsets} & {*range(start, start + len(sentence))} else sentence
            start += len(sentence)
        assert splice(sentences, dict.fromkeys(runs, "")).split() == kept.split()


@pytest.mark.parametrize(
    "old, written, expected",
    [
        (" A dog sits.", " A cow eats. A hen pecks. A", " A cow eats."),
        (" A dog sits on a big mat.", " A cow eats. A hen pecks. A", " A cow eats. A hen pecks."),
        (" A dog sits.", " A cow eats, and", ""),
        (" A dog sits.", " The sky is blue. A cow eats.", " A cow eats."),
        (" A dog sits.", "\n\n### Animals:\n- A", ""),
        ("\n- Dog", "\n- Cow\n- He", "\n- Cow"),
    ],
)
def test_a_fill_is_whole_new_and_about_as_long(old, written, expected):
    choice = CompletionOutput(0, written, [], None, None, finish_reason="length")
    assert fill(choice, old, {gist("The sky is blue.")}) == expected
