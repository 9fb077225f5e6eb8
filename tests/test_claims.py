"""Which objects a text claims."""

import json
import random

import pytest

from vllm_pti.errors import PTIError
from vllm_pti.sadt.claims import find_claims
from vllm_pti.sadt.passages import passages


def spans(text, objects=None):
    return [text[claim.start : claim.end] for claim in find_claims(text, objects).found]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("The image shows a calm scene, with a pleasant atmosphere.", []),
        ("Two flamingos stand by a wheelbarrow.", ["flamingos", "wheelbarrow"]),
        ("A hot dog lies on the coffee table.", ["hot dog", "coffee table"]),
        ("A stuffed bear sits in the kitchen sink.", ["bear", "kitchen sink"]),
        ("A woman drinks wine, and the dog’s collar is red.", ["woman", "wine", "dog", "collar"]),  # noqa: RUF001
        ("1. **Chairs**: wooden\n- Sink\n- T-shirt", ["Chairs", "Sink", "T-shirt"]),
        ("🙂 A man with a piano.", ["man", "piano"]),
        ("Soft light falls from two lights and a street light.", ["lights", "street light"]),
        ("No dog.", []),
        ("There are no people, cars or animals in the picture.", []),
        ("There is no dog on the sofa, but a cat.", ["sofa", "cat"]),
        ("The man isn't wearing a hat.", ["man"]),
        ("A dog without a leash chases a ball.", ["dog", "ball"]),
        ("The cat is not on the table.", ["cat", "table"]),
        ("It shows not only a cat but also a dog.", ["cat", "dog"]),
        ("The driver is not visible. There is no sign of a bus.", []),
        ("There are no cars, and a horse stands alone.", ["horse"]),
        ("There is nothing on the table, and nobody sees anything.", ["table"]),
        ("A cat looks at the camera, and a dog is facing the camera.", ["cat", "dog"]),
        ("A man holds a camera. A bag is next to the camera.", ["man", "camera", "bag", "camera"]),
        ("In the middle ground, a ball lies on the ground.", ["ball", "ground"]),
        ("A bird's-eye view of a European city shows a bird.", ["bird"]),
        ("The bird's eyes are shut.", ["bird"]),
        ("A cozy living room has a wooden cutting board.", ["board"]),
        ("There is an orange sitting on a plate.", ["orange", "plate"]),
        ("The man on the left wearing a hat holds a painting.", ["man", "hat", "painting"]),
    ],
)
def test_objects_in_prose(text, expected):
    assert spans(text) == expected
    assert not find_claims(text).foreign


def test_the_mentions_of_one_object_share_a_name():
    text = "Knives, a knife, buses, a Bus, leaves, giraffes, people and scissors."
    names = ["knife", "knife", "bus", "bus", "leaf", "giraffe", "person", "scissors"]
    assert [claim.name for claim in find_claims(text).found] == names


def test_listed_objects_replace_the_vocabulary():
    text = "Two hard-hats, a cat, no vest, a St. Bernard und ein Hund."
    listed = ["hard hat", "vest", "st. bernard", "Hund"]
    assert spans(text, listed) == ["hard-hats", "St. Bernard", "Hund"]
    assert spans("From a bird's eye view, she smiles at the camera.", ["bird", "camera"]) == []


@pytest.mark.parametrize("end", ['"}]}\n``` And a bus.', ""], ids=["whole", "cut off"])
def test_json_values_are_checked_and_keys_are_not(end):
    text = '```json\n{"dog": 1, "a cat": ["no car", "a \\"red\\"\\nkite"], "b": [{"x": "park_bench'
    found = find_claims(text + end).found
    assert [((text + end)[claim.start : claim.end], claim.path) for claim in found] == [
        ("kite", '$["a cat"][1]'),
        ("park_bench", "$.b[0].x"),
        *[("bus", None)] * bool(end),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Hay un perro negro sobre la mesa.",
        "Auf dem Tisch sitzt eine Katze.",
        "Un chien dort sur le canapé.",
        "A cat. 桌子上有一只狗。",
        json.dumps({"objects": ["собака"]}),
    ],
)
def test_another_language_does_not_look_clean(text):
    assert find_claims(text).foreign


def leaves(value, path="$"):
    if isinstance(value, dict | list):
        for step, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, path + (f".{step}" if isinstance(step, str) else f"[{step}]"))
    elif isinstance(value, str):
        yield path, value


@pytest.mark.parametrize("seed", range(20))
def test_json_passages_are_what_json_reads_and_any_cut_of_it_is_read(seed):
    rng = random.Random(seed)

    def value(depth):
        string = "".join(rng.choices('ab "\\\n{[,:é', k=rng.randint(0, 5)))
        items = [value(depth - 1) for _ in range(rng.randint(0, 3) * bool(depth))]
        return rng.choice([string, -1.5e-7, None, items, {f"k{n}": x for n, x in enumerate(items)}])

    document = {"root": [value(3), value(3)]}
    text = json.dumps(document, indent=rng.choice([None, 2]), ensure_ascii=seed % 2)
    found = [passage for passage in passages(text) if passage.path]
    assert [(passage.path, passage.text) for passage in found] == list(leaves(document))
    for passage in found:
        assert json.loads(text[passage.offsets[0] - 1 : passage.offsets[-1] + 1]) == passage.text
    for cut in range(len(text)):
        assert all(len(p.offsets) == len(p.text) + 1 for p in passages(text[:cut]))


@pytest.mark.parametrize("opening", ["[" * 500, json.dumps({"k" * 500: 0})[:-2] + "["])
def test_json_with_huge_paths_is_still_checked(opening):
    assert [claim[::3] for claim in find_claims(opening + '"A cat."').found] == [("cat", None)]


def test_a_flood_of_nouns_is_refused():
    with pytest.raises(PTIError, match="over 1000 different nouns"):
        find_claims(" ".join(f"The part is a x{number}." for number in range(1001)))
