"""`vllm-pti eval`, against a real server."""

import json
import socket
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from photos import MODEL, image_part, turn_by
from servers import API_KEY

from vllm_pti.cli import main

PROMPT = "What is this? <script>alert(1)</script>"


@pytest.fixture
def run(default_server, coco):
    def run(*args, url=default_server.url, ok=True):
        flags = ["--url", url, "--api-key", API_KEY, "-o", coco / "run", "--max-tokens", 6]
        result = CliRunner().invoke(main, ["eval", *map(str, [*args, *flags])])
        assert result.exit_code == (0 if ok else 1), result.output
        return result.output

    return run


def stored(coco):
    return [json.loads(line) for line in (coco / "run/answers.jsonl").read_text().splitlines()]


def results(coco):
    return json.loads((coco / "run/results.json").read_text())


def closed_url():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"http://127.0.0.1:{probe.getsockname()[1]}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append((self.tags[-1] if self.tags else None, data))


def test_a_run_resumes_and_is_scored_again_without_a_server(run, coco, default_server, oracle):
    chair = ["chair", "--coco", coco / "instances.json", "--prompt", PROMPT, "--grid", "scale=1,3"]
    table = run(*chair)
    first, replies = results(coco), stored(coco)
    assert list(first["scores"]) == ["plain", "scale=1.0", "scale=3.0"] and "CHAIRi" in table
    assert [bool(reply["pti"]) for reply in replies].count(True) == 4 == len(replies) - 2
    # The server steers by default, and plain must still be plain.
    expected = oracle.answer([turn_by("user", image_part("cat"), PROMPT)], tokens=6)
    (plain,) = [r for r in replies if r["setting"] == "plain" and r["image"].endswith("cat.png")]
    assert plain["text"] == oracle.processor.decode(expected.tokens).split("<end_of_utterance>")[0]

    journal = coco / "run/answers.jsonl"
    journal.write_bytes(journal.read_bytes()[:-30])
    assert "has no" in run(*chair, "--rescore", ok=False)
    prompts = default_server.metric("request_prompt_tokens_count")
    run(*chair)
    assert default_server.metric("request_prompt_tokens_count") == prompts + 1
    run(*chair, "--rescore", url=closed_url())
    assert results(coco) == first and len(stored(coco)) == 6


def test_the_report_marks_false_objects_and_keeps_text_as_text(run, coco):
    chair = ["chair", "--coco", coco / "instances.json", "--prompt", PROMPT]
    run(*chair, "--limit", 1)
    replies = [
        reply | {"text": "<img src=x> A cat and two mugs, or cups"} for reply in stored(coco)
    ]
    (coco / "run/answers.jsonl").write_text("\n".join(map(json.dumps, replies)))
    run(*chair, "--limit", 1, "--rescore")
    page = Page((coco / "run/report.html").read_text())
    assert [text for tag, text in page.texts if tag == "mark" and "cup" in text] == ["cups"] * 2
    assert "script" not in page.tags and "svg" in page.tags
    assert [link[:10] for link in page.links] == ["data:image"]
    assert results(coco)["scores"]["steered"]["CHAIRi"]["value"] == 50


@pytest.mark.parametrize("decoding", ["nucleus", "beam"])
def test_pope_under_each_decoding(run, coco, decoding):
    run("pope", "--coco", coco / "instances.json", "--decoding", decoding, "--system", "Be brief.")
    # The three splits ask the same two questions of each image, and each is sent once.
    assert (results(coco)["questions"], len(stored(coco))) == (12, 8)
    assert {
        bool(r["pti"] and r["pti"]["applied"]) for r in stored(coco) if r["setting"] != "plain"
    } == {True}


def test_a_judge_that_fails_or_gives_no_rating_is_counted(run, coco, default_server):
    row = {"question_type": "other", "image_src": "https://example.com/cat.png"}
    row |= {"image_content": ["Cat"], "question": "What is it?", "gt_answer": "A cat."}
    (coco / "response_template.json").write_text(json.dumps([row]))
    (coco / "template").write_text("Say only the word hello. {} {} {} {}")
    mmhal = ["mmhal", "--data", coco, "--judge-model", MODEL, "--judge-template", coco / "template"]
    assert "A judgement failed" in run(*mmhal, "--judge-url", closed_url())
    assert "judge" not in {reply["setting"] for reply in stored(coco)}
    run(*mmhal, "--judge-url", default_server.url, "--judge-api-key", API_KEY)
    assert "judge" in {reply["setting"] for reply in stored(coco)}
    plain = results(coco)["scores"]["plain"]
    assert (plain["failed judgements"]["value"], plain["score"]["value"]) == (1, None)


def test_detection_in_swapped_captions(run, coco):
    checks = ["--check", "fit={}", "--check", 'llcc={"method": "llcc", "similarity": 1}']
    run("detect", "--coco", coco / "instances.json", "--swapped", *checks)
    assert {reply["text"] for reply in stored(coco)} >= {
        "Coffee in a red cat.",
        "Coffee in a red cup.",
    }
    scores = {name: score["value"] for name, score in results(coco)["scores"]["plain"].items()}
    assert (scores["objects"], scores["false"], scores["found"]) == (5, 40, 100)
    assert scores["fit: AUROC"] == scores["asking: AUROC"] == 100
    assert {"llcc: F1", "SVAR: recall", "InterConf: precision"} <= scores.keys()
    assert "cup (" in (coco / "run/report.html").read_text()
    # A check is made on the image as the answer saw it. This server refuses the field.
    tiles = ["--extra-body", '{"mm_processor_kwargs": {"do_image_splitting": true}}']
    refusal = run(
        "detect", "--coco", coco / "instances.json", "--swapped", *checks, *tiles, ok=False
    )
    assert "mm_processor_kwargs" in refusal


def test_a_repair_is_scored_beside_the_answer_that_it_repairs(run, coco):
    chair = ["chair", "--coco", coco / "instances.json", "--limit", 1, "--prompt", "Which animal?"]
    run(*chair, "--mitigate", 'all={"threshold": 0, "objects": ["cat"]}')
    recall = {name: row["recall"]["value"] for name, row in results(coco)["scores"].items()}
    assert list(recall) == ["plain", "steered", "steered + all"] and recall["steered"] == 100
    (reply,) = [reply for reply in stored(coco) if reply["setting"] == "steered + all"]
    assert reply["sadt"]["original"]["objects"][0]["fate"] == "removed"
    assert "Before the repair" in (coco / "run/report.html").read_text()
    run(*chair, "--pti", "false", "--mitigate", "{}")
    assert list(results(coco)["scores"]) == ["plain", "plain + mitigate"]
    assert "--mitigate.round: unknown key" in run(*chair, "--mitigate", '{"round": 1}', ok=False)


def test_faults_are_named(run, coco):
    chair = ["chair", "--coco", coco / "instances.json", "--limit", 1]
    assert "does not answer" in run(*chair, url=closed_url(), ok=False)
    assert "pti.lamda_v: unknown key" in run(*chair, "--grid", "lamda_v=1", ok=False)
    assert "no such vectors" in run(*chair, "--pti", '{"vectors": "x"}', ok=False)

    manifest = json.loads((coco / "run/run.json").read_text())
    manifest["server"]["vectors"]["default"]["digest"] = "0"
    (coco / "run/run.json").write_text(json.dumps(manifest))
    assert "another model or other vectors" in run(*chair, ok=False)
