import pytest

from vllm_pti.words import ObjectWords, chair_synonyms


@pytest.mark.parametrize(
    "text, categories",
    [
        ("Two MEN, three puppies and some buses.", ["person", "dog", "bus"]),
        ("Knives, wine glasses, mice and policemen", ["knife", "wine glass", "mouse", "person"]),
        ("A hot-dog beside a teddy\nbear", ["hot dog", "teddy bear"]),
        ("A baby elephant and a baby", ["elephant", "person"]),
        ("Train tracks, a passenger train, a toilet seat", ["train", "toilet"]),
        ("The cat's carpet is a category", ["cat"]),
    ],
)
def test_coco_classes(text, categories):
    found = ObjectWords(chair_synonyms()).find(text)
    assert [mention.category for mention in found] == categories


def test_a_folders_own_classes_and_no_others():
    text = "Hard hats, a C++ book, a kitten and a dog."
    found = ObjectWords(["hard_hat", "C++ book", "Cat", ""]).find(text)
    assert [(category, text[start:end]) for category, start, end in found] == [
        ("hard_hat", "Hard hats"),
        ("C++ book", "C++ book"),
        ("Cat", "kitten"),
    ]
