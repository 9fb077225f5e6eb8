"""`"sadt": "mitigate"`. A threshold of zero makes the cat the object to remove."""

import asyncio
import base64
import io
import json
import re

import httpx
import numpy as np
import pytest
import torch
from photos import MODEL, ask, photo, turn_by
from PIL import Image
from readings import BAND
from servers import wait_for

from vllm_pti.repair.masks import masked
from vllm_pti.sadt.report import Patch

CAT = re.compile(r"\bcats?\b", re.IGNORECASE)


def against(*objects, **options):
    return {"mode": "mitigate", "objects": objects, "threshold": 0, **options}


@pytest.fixture
def chat(default_server):
    def chat(messages=None, *, stream=False, **fields):
        fields = {"temperature": 0, "max_tokens": 32, "return_token_ids": True} | fields
        return default_server.client.chat.completions.create(
            model=MODEL, messages=messages or ask(), stream=stream, extra_body=fields
        )

    return chat


def test_an_answer_with_nothing_flagged_is_unchanged(chat):
    fields = {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 16}
    checked = chat(sadt={"mode": "mitigate", "threshold": 1}, **fields).choices
    for plain, choice in zip(chat(**fields).choices, checked, strict=True):
        assert (choice.message, choice.token_ids) == (plain.message, plain.token_ids)
        assert choice.sadt["checked"] and "original" not in choice.sadt


def test_a_rewrite_keeps_the_other_sentences_and_counts_its_work(chat, default_server):
    plain = chat(max_tokens=64).choices[0].message.content
    first, second, *_ = re.findall(r"[^.]+\.", plain)
    word = next(w for w in re.findall(r"\w{4,}", second) if w not in first)
    counters = ["prompt_tokens_total", "generation_tokens_total"]
    before = np.array([*map(default_server.metric, counters)])
    response = chat(max_tokens=64, sadt=against(word))
    (choice,), usage = response.choices, response.usage
    done = [*map(default_server.metric, counters)] - before
    assert [usage.prompt_tokens, usage.completion_tokens, usage.total_tokens] == [*done, sum(done)]

    text, report = choice.message.content, choice.sadt
    assert text.startswith(first) and word not in text and len(choice.token_ids) <= 64
    assert report["strategy"] == "rewrite" and report["objects"] == []
    assert report["original"]["text"] == plain
    assert {found["fate"] for found in report["original"]["objects"]} == {"removed"}


def test_an_answer_is_never_repaired_into_nothing(chat):
    (choice,) = chat(max_tokens=14, sadt=against("cat", rounds=0)).choices
    assert choice.message.content == choice.sadt["original"]["text"]
    assert choice.sadt["objects"][0]["hallucinated"]
    assert choice.sadt["original"]["objects"][0]["fate"] == "kept"


def test_a_stream_sends_only_the_repaired_text_of_each_choice(chat):
    fields = {"sadt": against("cat", strategy="rewind"), "n": 2, "temperature": 0.5, "seed": 1}
    fields |= {"max_tokens": 20, "stop": ["."]}
    whole = chat(**fields)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert last.usage.total_tokens == whole.usage.total_tokens and len(whole.choices) == 2
    for choice in whole.choices:
        deltas = [c.choices[0].delta for c in chunks if c.choices[0].index == choice.index]
        text = "".join(delta.content for delta in deltas)
        assert text == choice.message.content and not CAT.search(text) and "." not in text
        assert CAT.search(deltas[-1].sadt["original"]["text"]) and len(choice.token_ids) <= 20


@pytest.mark.parametrize("strategy", ["rewrite", "paper"])
def test_a_response_format_holds(chat, strategy):
    schema = {"type": "object", "properties": {"cat": {"enum": ["cat", "dog"]}}}
    schema |= {"required": ["cat"], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "animal", "schema": schema}}
    (choice,) = chat(response_format=shape, sadt=against("cat", strategy=strategy)).choices
    assert json.loads(choice.sadt["original"]["text"]) == {"cat": "cat"}
    assert json.loads(choice.message.content) == {"cat": "dog" if strategy == "rewrite" else "cat"}


def painted(evidence, colour):
    """The chat, with the cat's photograph painted over by hand."""
    image, png = photo("cat").copy(), io.BytesIO()
    for patch in evidence:
        box = [round(x * side) for x, side in zip(patch["box"], image.size * 2, strict=True)]
        image.paste(colour, box)
    image.save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return [
        turn_by("user", {"type": "image_url", "image_url": {"url": url}}, ask()[0]["content"][1])
    ]


def test_harm_answers_from_the_masked_image_even_when_the_image_has_an_id(chat):
    plain = chat(pti=False).choices[0].message.content
    image, question = ask()[0]["content"]
    messages = [turn_by("user", image | {"uuid": "the-cat"}, question)]
    word = re.findall(r"\w{4,}", plain)[-2]
    sadt = against(word, strategy="paper", mask="black", top_k=32)
    (choice,) = chat(messages, pti=False, sadt=sadt).choices
    found = choice.sadt["original"]["objects"][0]
    assert (found["cause"], found["fate"]) == ("visual_uncertainty", "removed")
    expected = chat(painted(found["evidence"], (0, 0, 0)), pti=False).choices[0].message.content
    assert choice.message.content == expected != plain


@pytest.mark.parametrize("alpha", [0.0, 0.9])
def test_veed_chooses_from_the_lens_and_the_model(chat, oracle, alpha):
    sadt = against("cat", strategy="paper", alpha=alpha, method="ask", top_k=1)
    plain = chat(pti=False, max_tokens=14).choices[0]
    (choice,) = chat(pti=False, max_tokens=14, sadt=sadt).choices
    assert choice.sadt["original"]["objects"][0]["cause"] == "contextual_prior"

    (read,) = oracle.read(ask(), plain.message.content, ["cat"])
    patch = read["attention"][BAND].mean(0).argmax()
    fused = (1 - alpha) * read["last_lens"][patch] + alpha * read["choice"]
    before = plain.token_ids[: read["position"]]
    assert choice.message.content.startswith(
        oracle.processor.decode([*before, torch.argmax(fused)])
    )


@pytest.mark.parametrize("field", ["logit_bias", "bad_words", "allowed_token_ids"])
def test_veed_keeps_to_the_tokens_that_the_request_allows(chat, oracle, field):
    sadt = against("cat", strategy="paper", alpha=0.0, method="ask", top_k=1)
    (free,) = chat(pti=False, max_tokens=14, sadt=sadt).choices
    plain = oracle.processor.tokenizer.encode(free.sadt["original"]["text"])
    chosen = next(new for new, old in zip(free.token_ids, plain, strict=False) if new != old)
    limit = {
        "logit_bias": {chosen: -100},
        "bad_words": [oracle.processor.decode([chosen]).strip()],
        "allowed_token_ids": plain,
    }
    (choice,) = chat(pti=False, max_tokens=14, sadt=sadt, **{field: limit[field]}).choices
    assert choice.sadt["original"]["objects"][0]["cause"] == "contextual_prior"
    assert chosen not in choice.token_ids


def test_a_mask_covers_its_box_on_the_upright_image_and_nothing_else():
    upright = Image.fromarray(np.arange(4 * 8 * 3, dtype=np.uint8).reshape(4, 8, 3) * 2)
    turned = upright.rotate(90, expand=True)
    turned.getexif()[0x0112] = 6
    patch = Patch(image=1, box=[0.5, 0, 0.75, 0.5], attention=1, lens=[])
    same, changed = masked([upright, turned], [patch], "mean")
    expected = np.array(upright)
    assert (np.array(same) == expected).all()
    expected[:2, 4:6] = [93, 95, 97]
    assert (np.array(changed) == expected).all() and not changed.getexif()


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"logprobs": True}, "logprobs"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"sadt": against("cat", rounds=9)}, "sadt.rounds"),
        ({"sadt": against("cat", alpha=0.5)}, "has no alpha"),
        ({"sadt": {"rounds": 1}}, "unknown key"),
        ({"sadt": "fix"}, '"mitigate"'),
        ({"messages": [turn_by("user", "Hello")]}, "no image"),
    ],
)
def test_a_chat_that_cannot_be_repaired_is_refused(default_server, fields, cause):
    body = {"messages": ask(), "max_tokens": 1, "sadt": "mitigate"} | fields
    response = default_server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_rounds(default_server, stream):
    server = default_server
    body = {"messages": ask(), "max_tokens": 48, "ignore_eos": True, "temperature": 0}
    body |= {"sadt": against("cat", strategy="rewind"), "stream": stream}

    def finished():
        return server.metric("request_success_total", finished_reason="length") - before

    async def give_up():
        async with httpx.AsyncClient(headers=server.http.headers, timeout=60) as client:
            task = asyncio.create_task(client.post(f"{server.url}/v1/chat/completions", json=body))
            # The answer, the forced pass and the question. The rewind is next.
            await asyncio.to_thread(wait_for, lambda: finished() == 3, "no repair began")
            task.cancel()

    before = server.metric("request_success_total", finished_reason="length")
    asyncio.run(give_up())
    server.empty_cache()
    assert finished() == 3
