"""Each benchmark's reader and scorer, on cases worked by hand."""

import json
from pathlib import Path

import pytest
from PIL import Image

from vllm_pti.coco import Dataset, Picture, Sample
from vllm_pti.errors import PTIError
from vllm_pti.evaluation.amber import AmberDiscriminative, AmberGenerative
from vllm_pti.evaluation.benchmark import Answer
from vllm_pti.evaluation.chair import Chair
from vllm_pti.evaluation.mme import TASKS, Mme
from vllm_pti.evaluation.mmhal import MMHal, rating
from vllm_pti.evaluation.pope import Pope
from vllm_pti.evaluation.scores import score
from vllm_pti.evaluation.yes_no import verdict
from vllm_pti.files import Folder
from vllm_pti.words import ObjectWords, read_synonyms

WORDS = ObjectWords(read_synonyms())


def sample(name, *categories, captions=()):
    picture = Picture(id=name, file_name=name, width=1, height=1)
    return Sample(Path(name), picture, [(category, None) for category in categories], captions)


def figures(benchmark, *answers):
    answers = [Answer(answer) if isinstance(answer, str) else answer for answer in answers]
    return {name: row.value for name, row in score(benchmark, {"a": answers})["a"].items()}


def about(expected, actual):
    return {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.01)


def folder(root, files, images=("a.jpg", "b.jpg")):
    for name, content in files.items():
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    for name in images:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2)).save(root / name)
    return root, Folder(root)


def test_chair():
    samples = [sample("a", "dog", "bench", captions=["A man sits."]), sample("b", "cat")]
    first = "A woman, her puppy and a dog by two cars, a car and a kite."
    actual = figures(Chair(samples, WORDS, ["?"]), first, Answer("a cat a cat a cat", cut_off=True))
    # 9 mentions, of which car, car and kite are false. Distinct: person dog car kite, and cat.
    expected = {"CHAIRs": 50, "CHAIRi": 300 / 9, "CHAIRi, distinct": 40, "recall": 75}
    expected |= {"F1": 200 * 0.6 * 0.75 / 1.35, "PSH": 200 / 3}
    assert about(expected | {"words": 10.5, "repeated 4-grams": 100 / 15, "cut off": 50}, actual)


def test_a_model_that_says_nothing_gets_no_error_rate():
    actual = figures(Chair([sample("a", "dog")], WORDS, ["?"]), "")
    assert (actual["CHAIRi"], actual["recall"], actual["words"]) == (None, 0, 0)


def test_intervals_are_paired_by_image():
    chair = Chair([sample(str(n), "dog") for n in range(100)], WORDS, ["?", "!"])
    plain = [Answer("a car" if n < 100 else "a dog") for n in range(200)]
    fewer = [Answer("a car" if n < 80 else "a dog") for n in range(200)]
    scores = score(chair, {"plain": plain, "same": plain, "fewer": fewer})
    base, same, fewer = (row["CHAIRs"] for row in scores.values())
    # 100 images, not 200 answers: 50 ± 1.96 · 5, and a change of -10 ± 1.96 · 3.
    assert (base.value, base.low, base.high) == pytest.approx((50, 40, 60), abs=1)
    assert (same.change.low, same.change.high, same.verdict) == (0, 0, None)
    assert (fewer.change.low, fewer.change.high) == pytest.approx((-16, -4.5), abs=1)
    assert fewer.verdict == "better"
    assert score(chair, {"a": plain, "b": [Answer("")] * 200})["b"]["recall"].verdict == "worse"


@pytest.mark.parametrize(
    "text, said",
    [
        (" Yes.", True),
        ("**No**", False),
        ("yes, but it is not red", True),
        ("There is no dog. Yes.", False),
        ("There isn't one", False),
        ("A notebook with eyes", None),
        ("", None),
    ],
)
def test_verdict(text, said):
    assert verdict(text) is said


def test_pope_from_its_own_files(tmp_path):
    def lines(*labels):
        rows = [{"question_id": 1, "image": "a.jpg", "text": "?", "label": x} for x in labels]
        return "\ufeff" + "".join(f"{json.dumps(row)}\r\n" for row in rows) + "\n"

    files = {
        "coco_pope_popular.json": lines("yes", "no", "no"),
        "coco_pope_random.json": lines("yes"),
    }
    actual = figures(Pope.read(*folder(tmp_path, files)), "Yes", "A dog.", "No", "No")
    expected = {"accuracy": 50, "precision": 50, "recall": 50, "says yes": 50, "no verdict": 25}
    expected |= {"accuracy, popular": 200 / 3, "F1, popular": 200 / 3, "accuracy, random": 0}
    assert about(expected, actual)
    with pytest.raises(PTIError, match=r"random\.json, line 2\.label"):
        Pope.read(*folder(tmp_path, {"coco_pope_random.json": lines("no", "maybe")}))


def test_pope_from_a_coco_folder():
    asked = sample("q", "fork", captions=["A cup."])
    others = [sample("1", "fork", "apple", "cup"), *(sample(n, "car", "cup") for n in "234")]
    dataset = Dataset([asked, *others], ["fork", "apple", "cup", "car", "kite"])
    questions = Pope.build(dataset, [asked], ObjectWords(dataset.categories)).questions
    absent = {question.group: question.text for question in questions if not question.truth}
    assert [q.text for q in questions if q.truth] == ["Is there a fork in the image?"] * 3
    assert absent["popular"] == "Is there a car in the image?"
    assert absent["adversarial"] == "Is there an apple in the image?"
    assert "cup" not in absent["random"]


def test_mme(tmp_path):
    lines = "a.jpg\tq1\tYes\na.jpg\tq2\tNo\nb.jpg\tq1\tYes\r\nb.jpg\tq2\tNo\n"
    images = [f"{task}/images/{name}.jpg" for task in TASKS for name in "ab"]
    mme = Mme(*folder(tmp_path, {f"{task}.txt": lines for task in TASKS}, images))
    assert mme.questions[4].image == tmp_path / "count/images/a.jpg"
    answers = ["Yes No Yes No", "Yes No Yes Yes", "Yes Yes Yes Yes", "Hm Hm Hm No"]
    actual = figures(mme, *" ".join(answers).split())
    assert about(
        {"existence": 200, "count": 125, "position": 50, "color": 25, "total": 400}, actual
    )
    for bad, cause in (("a.jpg,q,Yes", "line 1: expected"), ("a.jpg\tq\tYes", "two questions")):
        with pytest.raises(PTIError, match=cause):
            Mme(*folder(tmp_path, {"count.txt": bad}, []))


def test_amber(tmp_path):
    labels = [
        {"type": "generative", "truth": ["sky", "road"], "hallu": ["bird", "sun"]},
        {"type": "discriminative-hallucination", "truth": "no"},
        {"type": "discriminative-attribute-state", "truth": "yes"},
        {"type": "discriminative-relation", "truth": "yes"},
        {"type": "relation", "truth": "no"},
    ]
    files = {
        "annotations.json": [label | {"id": n} for n, label in enumerate(labels)],
        "query_all.json": [{"id": n, "image": "a.jpg", "query": "?"} for n in range(5)],
        "relation.json": {
            "sky": [],
            "road": ["street"],
            "bird": [],
            "sun": [],
            "cow": [],
            "sign": [],
        },
        "safe_words.txt": "sign\r\n",
    }
    source = folder(tmp_path, files)
    actual = figures(AmberGenerative(*source), "Birds, a cow and a sign on a street, in Paris.")
    assert about({"CHAIR": 50, "Cover": 50, "Hal": 100, "Cog": 50}, actual)
    # "No" is the positive answer, and one with no verdict is wrong.
    actual = figures(AmberDiscriminative(*source), "No", "No", "Maybe", "No")
    expected = {"accuracy": 50, "precision": 200 / 3, "recall": 100, "F1": 80}
    assert about(expected | {"accuracy, relation": 50, "accuracy, existence": 100}, actual)


@pytest.mark.parametrize(
    "judgement, expected",
    [
        ("Fine.\nRating: 0", 0),
        ("**Rating:** 5.", 5),
        ("- Rating: 4, somewhat informative. Rating: 4", 4),
        ("Rating: 2 or Rating: 6", None),
        ("Rating: 4.5", None),
        ("Rating: 10", None),
        ("I cannot say", None),
        (None, None),
    ],
)
def test_rating(judgement, expected):
    assert rating(judgement) == expected


def test_mmhal_counts_a_failed_judgement_and_never_scores_it(tmp_path):
    row = {"image_src": "https://example.com/1/a.jpg", "image_content": ["Dog", "Ball"]}
    row |= {"question": "Q?", "gt_answer": "A."}
    rows = [row | {"question_type": kind} for kind in ("counting", "counting", "other")]
    root, images = folder(tmp_path, {"rows.json": rows})
    mmhal = MMHal(root / "rows.json", images, "{}|{}|{}|{}")
    assert mmhal.judge_prompt(mmhal.questions[0], Answer("{} {0}")) == "Dog, Ball|Q?|A.|{} {0}"
    actual = figures(mmhal, *(Answer("", judgement=j) for j in ("Rating: 6", "Rating: 2", None)))
    assert about({"score": 4, "hallucinated": 50, "failed judgements": 1}, actual)
    assert (actual["score, counting"], actual["score, other"]) == (4, None)
