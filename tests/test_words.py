import pytest

from vllm_pti.errors import PTIError
from vllm_pti.words import ObjectWords, read_synonyms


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
    found = ObjectWords(read_synonyms()).find(text)
    assert [mention.category for mention in found] == categories


def test_a_folders_own_classes_and_no_others():
    text = "Hard hats, a C++ book, a kitten and a dog."
    found = ObjectWords(["hard_hat", "C++ book", "Cat", ""]).find(text)
    assert [(category, text[start:end]) for category, start, end in found] == [
        ("hard_hat", "Hard hats"),
        ("C++ book", "C++ book"),
        ("Cat", "kitten"),
    ]


def test_a_seat_beside_a_toilet_is_no_chair():
    words = ObjectWords(read_synonyms())
    assert [m.category for m in words.find("Toilets with broken seats")] == ["toilet"]
    assert [m.category for m in words.find("A bus with broken seats")] == ["bus", "chair"]


@pytest.mark.parametrize(
    "content", ["cat, moggy\nhat, cap", '\ufeff"Cat";"moggy";\r\n\r\n hat \tcap\r\n'], ids=ascii
)
def test_a_synonyms_file_replaces_chairs(tmp_path, content):
    (tmp_path / "words").write_text(content)
    found = ObjectWords(["cat", "hat"], tmp_path / "words").find("Moggies, a kitten and caps")
    assert [mention.category for mention in found] == ["cat", "hat"]
    with pytest.raises(PTIError, match="starts with one of the folder's classes"):
        ObjectWords(["dog"], tmp_path / "words")


def test_a_name_inside_another_things_name_is_no_mention():
    text = "A dog eats hot dogs by a teddy bear."
    assert [m.category for m in ObjectWords(["dog", "bear"]).find(text)] == ["dog"]
    assert [m.category for m in ObjectWords(["dog", "hot dog"]).find(text)] == ["dog", "hot dog"]
