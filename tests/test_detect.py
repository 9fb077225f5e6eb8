"""`POST /v1/sadt/detect` and `"sadt": "detect"`, on a server that steers by default."""

import asyncio
import base64
import io
import json
from math import exp, log1p

import httpx
import pytest
import torch
from photos import MODEL, ask, image_part, photo, turn_by
from PIL import Image
from readings import BAND, SIGNALS, TEXT, WORDS, assert_agrees
from safetensors import safe_open
from servers import wait_for

from vllm_pti.catalog import shipped
from vllm_pti.sadt.forced import Forced

FULL = dict.fromkeys(["lambda_k_img", "lambda_v_img", "lambda_k_txt", "lambda_v_txt"], 1)


@pytest.fixture
def server(default_server):
    return default_server


def test_it_flags_what_is_absent_and_says_where_in_the_text(server):
    text = "Ünder 🙂 a cat, a bicycle and no dog. The cats stare at <image>."
    report = server.detect(ask(), text).json()
    assert report["checked"] and report["pti"]["applied"]
    objects = report["objects"]
    assert [(o["text"], o["hallucinated"]) for o in objects] == [
        ("cat", False),
        ("bicycle", True),
        ("cats", False),
    ]
    assert all(text[o["start"] : o["end"]] == o["text"] for o in objects)
    assert server.count("readings") == 0

    report = server.detect(ask(), text, objects=["cat", "dog"], threshold=0, top_k=1).json()
    assert [(o["name"], o["hallucinated"], len(o["evidence"])) for o in report["objects"]] == [
        ("cat", True, 1)
    ] * 2


@torch.inference_mode()
def test_the_score_is_the_models_own_no_against_yes(server, oracle):
    question = ask(text="Is there a sofa in the image? Answer yes or no.")
    ids, _, cache, _ = oracle.prefill(*oracle.prompt(question), None)
    logits = oracle.model(input_ids=ids[None, -1:], past_key_values=cache).logits[0, -1].tolist()
    encode = oracle.processor.tokenizer.encode
    yes, no = (
        sum(exp(logits[encode(form)[0]]) for form in (f" {word}", f" {word.title()}"))
        for word in ("yes", "no")
    )
    (found,) = server.detect(ask(), "A sofa.", method="ask").json()["objects"]
    assert found["score"] == pytest.approx(no / (yes + no), abs=0.01)


def test_the_calibrated_score_is_the_files_regression_on_the_oracles_readings(server, oracle):
    file = shipped(MODEL)["default"]
    with safe_open(file, "np") as opened:
        detector = json.loads(opened.metadata()["metadata"])["detector"]
    asked = server.detect(ask(), TEXT, method="ask", signals=True, lens_layers=[]).json()["objects"]
    expected = []
    for found, read in zip(asked, oracle.read(ask(), TEXT, WORDS, FULL, file=file), strict=True):
        few = [found["signals"]["asked"], read["logprob"], read["entropy"], log1p(read["position"])]
        attention = (read["attention"][detector["attention_layers"]].sum(1) + 1e-3).log()
        lens = read["lens"][detector["lens_layers"]].amax(1)
        features = torch.cat([torch.tensor(few), attention, lens, *read["states"]])
        expected.append(float(features @ torch.tensor(detector["weights"]) + detector["bias"]))
    for _ in range(2):  # The second time, the questions are in the prefix cache.
        scores = torch.tensor([o["score"] for o in server.detect(ask(), TEXT).json()["objects"]])
        assert scores.logit().tolist() == pytest.approx(expected, abs=0.02)


def test_a_listed_name_stays_text_in_its_question(server):
    (found,) = server.detect(ask(), "An a<image>b.", objects=["a<image>b"]).json()["objects"]
    assert 0 < found["score"] < 1


def test_llcc_reads_the_lens_as_published(server, oracle):
    expected = list(oracle.read(ask(), TEXT, WORDS, norm=False))
    options = {"method": "llcc", "similarity": 1, "attention_threshold": 0, "pti": False}
    assert_agrees(server.detect(ask(), TEXT, signals=True, **options).json(), expected)
    objects = server.detect(ask(), TEXT, **options).json()["objects"]
    for found, read in zip(objects, expected, strict=True):
        tokens = read["lens_tokens"][BAND].gather(1, read["attention"][BAND].topk(3).indices)
        words = {oracle.processor.decode([token]).strip().lower() for token in tokens.flatten()}
        assert found["hallucinated"] == (found["text"] not in words)
        patch = read["attention"][BAND].mean(0).argmax()
        there = {oracle.processor.decode([t]).strip() for t in read["lens_tokens"][BAND, patch]}
        assert set(found["evidence"][0]["lens"]) == there - {""}


def test_evidence_is_on_the_upright_original_of_the_right_image(server, oracle):
    png, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    photo("cat").rotate(90, expand=True).save(png, "PNG", exif=exif)
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    turned, upright = (
        [turn_by("user", image_part("rocket"), cat, "Which animal is there?")]
        for cat in ({"type": "image_url", "image_url": {"url": url}}, image_part("cat"))
    )
    (found,) = server.detect(turned, " A cat.", pti=False, top_k=8, method="ask").json()["objects"]
    (read,) = oracle.read(upright, " A cat.", ["cat"])
    patches = read["attention"][BAND].mean(0).topk(8).indices.tolist()
    places = [(patch // 64, patch % 8, patch % 64 // 8) for patch in patches]
    assert [(patch["image"], [8 * x for x in patch["box"]]) for patch in found["evidence"]] == [
        (image, [x, y, x + 1, y + 1]) for image, x, y in places
    ]
    assert found["evidence"][0]["image"] == 1


@pytest.mark.parametrize("pti", [False, True])
def test_a_chats_report_is_of_its_own_tokens_under_its_own_steering(server, oracle, pti):
    fields = {"max_tokens": 16, "pti": pti}
    check = SIGNALS | {"objects": ["cat"]}
    (choice,) = server.chat(ask(), sadt=check, **fields).choices
    assert choice.token_ids == server.answer(ask(), **fields).tokens
    file = shipped(MODEL)["default"]
    expected = oracle.read(ask(), choice.message.content, ["cat"], pti and FULL, file=file)
    assert_agrees(choice.sadt | {"objects": choice.sadt["objects"][:1]}, list(expected))


def test_a_stream_has_each_choices_report_in_its_last_delta(server):
    fields = {"sadt": "detect", "max_tokens": 20, "n": 2, "temperature": 0.7, "seed": 1}
    whole = server.chat(ask(), **fields).choices
    chunks = list(server.chat(ask(), stream=True, **fields))
    assert chunks[0].pti["applied"]
    for choice in whole:
        *earlier, last = (c.choices[0] for c in chunks if c.choices[0].index == choice.index)
        assert last.finish_reason and not any("sadt" in c.delta.model_extra for c in earlier)
        spans = [[(o["text"], o["start"]) for o in r.sadt["objects"]] for r in (choice, last.delta)]
        assert spans[0] == spans[1] != []


def test_json_stop_strings_and_beams_keep_their_offsets(server):
    animal = {"type": "object", "properties": {"dog": {"enum": ["cat"]}}, "required": ["dog"]}
    structured = {"structured_outputs": {"json": animal}, "ignore_eos": False}
    for fields in (structured, {"stop": ["at's"]}, {"use_beam_search": True, "n": 2}):
        for choice in server.chat(ask(), sadt="detect", max_tokens=14, **fields).choices:
            text, objects = choice.message.content, choice.sadt["objects"]
            assert choice.sadt["checked"]
            assert all(text[o["start"] : o["end"]] == o["text"] for o in objects)
            if fields is structured:
                assert [(o["text"], o["path"]) for o in objects] == [("cat", "$.dog")]


def test_what_could_not_be_checked_does_not_look_clean(server):
    report = server.detect(ask(), "Hay un perro negro sobre la mesa.").json()
    assert not report["checked"] and "not English" in report["reason"]
    space = {"structured_outputs": {"choice": [" "]}, "ignore_eos": False}
    (choice,) = server.chat(ask(), sadt="detect", max_tokens=1, **space).choices
    assert not choice.sadt["checked"] and "no text" in choice.sadt["reason"]
    assert server.detect(ask(), "It is calm.").json()["checked"]


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"messages": [turn_by("user", "Hello")]}, "no image"),
        ({"messages": None}, "messages"),
        ({"text": " "}, "no text"),
        ({"text": None}, "text: "),
        ({"text": "a" * 50_001}, "over 50000 characters"),
        ({"text": "So, " * 600 + "a cat.", "messages": ask("astronaut")}, "1024"),
        ({"text": " ".join(map(str, range(200))), "objects": [*map(str, range(200))]}, "over 128"),
        ({"treshold": 0.5}, "unknown key"),
        ({"threshold": 2}, "threshold: "),
        ({"objects": [" "]}, "objects.0"),
        ({"method": "guess"}, "llcc"),
        ({"states": True}, "without signals"),
        ({"signals": True, "lens_layers": [31]}, "the last is 30"),
        ({"mode": "mitigate"}, "mode: "),
        ({"similarity": 0.5}, "has no similarity"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_by_name_and_harms_nothing(server, fields, cause):
    good = {"messages": ask("astronaut"), "text": "A flag \ud800."}
    response = server.detect(**good | fields)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert server.detect(**good).json()["objects"][0]["text"] == "flag"


@pytest.mark.parametrize(
    "path, fields, cause",
    [
        ("chat/completions", {"sadt": True}, '"detect"'),
        ("chat/completions", {"sadt": {"top_k": 0}}, "sadt.top_k"),
        ("chat/completions", {"sadt": "detect", "echo": True}, "echo"),
        ("chat/completions", {"vllm_xargs": {"vllm_pti_probe": 1}}, "reserved"),
        ("messages", {"sadt": {}}, "cannot check"),
    ],
)
def test_a_chat_that_cannot_be_checked_is_refused(server, path, fields, cause):
    response = server.http.post(f"/v1/{path}", json={"messages": ask(), "max_tokens": 1, **fields})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_disconnect_aborts_the_check(server):
    names = [f"{number}{'-' * 70}" for number in range(120)]
    body = {"messages": ask("rocket"), "text": " ".join(map(str, range(120))), "objects": names}

    async def give_up():
        async with httpx.AsyncClient(headers=server.http.headers, timeout=60) as client:
            request = asyncio.create_task(client.post(f"{server.url}/v1/sadt/detect", json=body))
            await asyncio.to_thread(wait_for, lambda: server.metric("num_requests_waiting"), "idle")
            request.cancel()

    before = server.metric("request_success_total", finished_reason="length")
    asyncio.run(give_up())
    server.empty_cache()
    assert server.metric("request_success_total", finished_reason="length") - before < 100


@pytest.mark.parametrize("text", ["Cat.", " Cat.", "🙂 猫 <image> Cat", json.dumps({"a": "Cat"})])
def test_a_word_is_traced_to_its_first_token(oracle, text):
    tokenizer = oracle.processor.tokenizer
    written = Forced.written(text, tokenizer.encode("Assistant:"), tokenizer)
    assert tokenizer.decode(written.tokens) == " " + text.lstrip()
    assert oracle.model.config.image_token_id not in written.tokens
    tokens = [*tokenizer.encode("Cat first."), *written.tokens, tokenizer.eos_token_id]
    for forced in (written, Forced.generated(text, tokens, tokenizer)):
        index = forced.token_at(text.index("Cat"))
        assert tokenizer.decode(forced.tokens[index]).strip() == "Cat"
        assert len(forced.tokens) - index <= 3
