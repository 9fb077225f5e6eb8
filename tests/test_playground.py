"""The playground, in Chromium, against a real engine."""

import json
import os
import re
import subprocess
import sys

import pytest
from photos import DESCRIBE, MODEL, ask, photo, saved
from playwright.sync_api import expect, sync_playwright
from servers import API_KEY, program

TOKENS = 40
MARKUP = '<img src=x onerror="document.title=1"> 😀 '
# Quotes and substitutions, which must stay text in a shell and in Python.
AWKWARD = 'What\'s "this" $(touch ran) `touch ran` \\ %s base64,?'

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, default_server):
    """Fails on a script's error, and on a request to any other server."""
    permissions, faults = ["clipboard-read", "clipboard-write"], []
    with browser.new_context(permissions=permissions) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith(default_server.url) or faults.append(r.url))
        page.goto(f"{default_server.url}/playground")
        expect(page.locator("#error")).to_have_text("This server needs an API key.")
        log_in(page, API_KEY)
        expect(page.locator("#model")).to_contain_text("SmolVLM")
        page.get_by_label("Tokens at most").fill(str(TOKENS))
        yield page
    assert not faults


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def choose(page, data, name="cat.png"):
    page.locator("#file").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})
    page.locator("#photo[src]").wait_for(state="attached")


def answers(page):
    page.get_by_role("button", name="Ask").click()
    return settled(page)


def settled(page):
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()
    return page.locator(".answer").all_text_contents()


def choice(server, text=DESCRIBE, **fields):
    body = {"messages": ask(text=text), "max_tokens": TOKENS, "temperature": 0}
    return server.client.chat.completions.create(model=MODEL, **body, extra_body=fields).choices[0]


def test_both_answers_are_the_apis_and_a_word_lights_its_patches(page, default_server):
    choose(page, saved(photo("cat")))
    page.get_by_role("slider", name="Image values").fill("2")
    plain, steered = (
        choice(default_server, pti=p, sadt="detect") for p in (False, {"lambda_v_img": 2})
    )
    assert answers(page) == [plain.message.content, steered.message.content]
    assert plain.message.content != steered.message.content

    marks, objects = page.get_by_label("Plain").locator("mark"), plain.sadt["objects"]
    assert marks.all_text_contents() == [found["text"] for found in objects]
    page.get_by_label("Shade doubtful objects").focus()
    for found, reach in (
        (objects[0], lambda: page.keyboard.press("Tab")),
        (objects[-1], marks.last.hover),
    ):
        reach()
        expect(page.locator("#evidence")).to_contain_text(f"{found['text']}: {found['score']:.0%}")
        whole = page.locator("#photo").bounding_box()
        for lit, patch in zip(page.locator("#patches div").all(), found["evidence"], strict=True):
            box = lit.bounding_box()
            x, y, width, height = (box[side] for side in ("x", "y", "width", "height"))
            corners = [
                (x - whole["x"]) / whole["width"],
                (y + height - whole["y"]) / whole["height"],
            ]
            assert corners == pytest.approx(patch["box"][::3], abs=0.01) and width > 5
            assert patch["lens"][0] in page.locator("#evidence").text_content()


def test_one_click_repairs(page, default_server):
    question = "What colour is the laptop?"
    choose(page, saved(photo("cat")))
    page.get_by_label("Question", exact=True).fill(question)
    before, _ = answers(page)
    page.get_by_label("Plain").get_by_role("button", name="Repair").click()
    repaired = choice(default_server, question, pti=False, sadt="mitigate")
    assert settled(page)[0] == repaired.message.content != before
    expect(page.get_by_label("Plain").get_by_role("status")).to_contain_text("Removed: laptop")


def test_the_copied_requests_run_and_hold_no_key(page, tmp_path):
    name = "it's a $cat.png"
    (tmp_path / name).write_bytes(saved(photo("cat")))
    choose(page, saved(photo("cat")), name)
    page.get_by_label("Question", exact=True).fill(AWKWARD)
    _, steered = answers(page)
    pane, env = page.get_by_label("Steered"), os.environ | {"VLLM_API_KEY": API_KEY}
    for language, runner in (("curl", "sh"), ("Python", sys.executable)):
        pane.get_by_role("button", name=f"Copy as {language}").click()
        expect(pane.get_by_role("status")).to_contain_text("Copied.")
        code = page.evaluate("navigator.clipboard.readText()")
        printed = subprocess.check_output([runner, "-c", code], cwd=tmp_path, env=env)
        assert json.loads(printed)["choices"][0]["message"]["content"] == steered
        assert API_KEY not in code and not (tmp_path / "ran").exists()


def test_markup_in_an_answer_stays_text(page):
    """The model cannot be made to write this, so the stream is rewritten on its way."""

    def with_markup(route):
        response, start = route.fetch(), json.dumps(MARKUP)
        body = response.text().replace('"content":""', f'"content":{start}', 1)
        moved = lambda match: f"{match[1]}{int(match[2]) + len(MARKUP)}"  # noqa: E731
        route.fulfill(response=response, body=re.sub(r'("start":|"end":)(\d+)', moved, body))

    choose(page, saved(photo("cat")))
    page.route("**/chat/completions", with_markup)
    assert all(answer.startswith(MARKUP) for answer in answers(page))
    assert page.locator(".answer :not(mark)").count() == 0
    assert "cat" in page.locator("mark").all_text_contents()


def test_errors_are_in_words(page):
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#error")).to_have_text("Choose a photograph first.")
    choose(page, b"not a photograph")
    expect(page.locator("#evidence")).to_contain_text("cannot show cat.png")
    alert = page.get_by_label("Plain").get_by_role("alert")
    answers(page)
    expect(alert).to_contain_text("the file is broken")
    log_in(page, "wrong")
    expect(page.locator("#error")).to_have_text("The server does not take that API key.")
    page.context.set_offline(True)
    answers(page)
    expect(alert).to_have_text("The server cannot be reached.")
