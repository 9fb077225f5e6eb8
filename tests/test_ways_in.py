"""Each way of decoding, and each route that takes an image, on a tiny LLaVA."""

import json
import re
from functools import partial

import pytest
import torch
from checkpoints import add_adapter
from oracle import TOKENS, FamilyOracle
from photos import DESCRIBE, MODEL, ask, image_part, part_of, turn_by
from servers import BLOCK_SIZE, HAS_V1, to_answer
from tiny import CHAT, OTHER, PTI

pytestmark = pytest.mark.each_release

URL = image_part("cat")["image_url"]["url"]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
START = "In this picture there is a"


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("llava")


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    """An oracle with the adapter merged in."""
    oracle = FamilyOracle(model.file, model.folder)
    oracle.adapter = tmp_path_factory.mktemp("adapter")
    add_adapter(oracle.model, oracle.adapter)
    return oracle


@pytest.fixture(scope="module")
def server(model, adapted):
    """It steers by default, so a route that lost the `pti` field would be seen."""
    lora = ["--enable-lora", "--lora-modules", f"adapter={adapted.adapter}"]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    more = ["--pti-default", "--enable-scale-out", "--return-tokens-as-token-ids"]
    with model.serve(*lora, *tools, *more) as server:
        yield server


def forced(model):
    return model.oracle.processor.tokenizer.encode(f" {START}", add_special_tokens=False)


def test_beam_search_finds_the_oracles_five_beams(model, server):
    beams = [(0.0, [])]
    for _ in range(4):
        tops = [model.oracle.choices(CHAT, PTI, tokens)[-1].topk(5) for _, tokens in beams]
        longer = [
            (total + float(logprob), [*tokens, int(token)])
            for (total, tokens), top in zip(beams, tops, strict=True)
            for logprob, token in zip(*top, strict=True)
        ]
        beams = sorted(longer, reverse=True)[:5]
    response = server.chat(CHAT, use_beam_search=True, n=5, max_tokens=4)
    found = [to_answer(response, index) for index in range(5)]
    assert [beam.tokens for beam in found] == [tokens for _, tokens in beams]
    totals = [total for total, _ in beams]
    assert [sum(beam.logprobs) for beam in found] == pytest.approx(totals, abs=2e-3)


@pytest.mark.skipif(not HAS_V1, reason="minutes under Triton's interpreter")
def test_long_beams_go_on_from_their_own_steered_blocks_and_from_no_others(model, server):
    edits, tokens = server.count("edits"), 3 * BLOCK_SIZE
    for pti in (PTI, OTHER, PTI):
        beam = server.answer(CHAT, pti=pti, use_beam_search=True, n=2, max_tokens=tokens)
        theirs = model.oracle.choices(CHAT, pti, beam.tokens)[range(tokens), beam.tokens]
        assert beam.logprobs == pytest.approx(theirs.tolist(), abs=2e-3)
    # A beam is edited only until the block with the prompt's end is full.
    assert server.count("edits") - edits <= 3 * 2 * (BLOCK_SIZE + 1)
    assert server.answer(CHAT, pti=False) == model.oracle.answer(CHAT)


def assert_follows(model, choice):
    """The best two tokens that a step allows lie as far apart as in the steered model."""

    def errors(pti):
        theirs = model.oracle.choices(CHAT, pti, choice.token_ids)
        for step, logprobs in zip(choice.logprobs.content, theirs, strict=False):
            best, second = (
                top.logprob - float(logprobs[int(top.token.removeprefix("token_id:"))])
                for top in step.top_logprobs
            )
            if step.top_logprobs[1].logprob > -1000:
                yield abs(best - second)

    assert max(errors(PTI)) < 2e-3 and max(errors(None)) > 0.1


@pytest.mark.skipif(not HAS_V1, reason="0.32's CPU operators lack the one that 0.36 samples with")
def test_nucleus_sampling_draws_from_the_steered_nucleus(model, server):
    (choice,) = server.chat(CHAT, temperature=1, top_p=0.1, seed=1, top_logprobs=2).choices
    assert_follows(model, choice)
    chances = model.oracle.choices(CHAT, PTI, choice.token_ids[:-1]).exp()
    drawn = chances.gather(1, torch.tensor(choice.token_ids)[:, None])
    likelier = (chances * (chances > drawn)).sum(1)
    assert 0 < likelier.max() < 0.1


def test_structured_output(model, server):
    pattern = "[a-z]{30}"
    fields = {"structured_outputs": {"regex": pattern}, "ignore_eos": False, "top_logprobs": 2}
    (choice,) = server.chat(CHAT, max_tokens=40, **fields).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert_follows(model, choice)


def test_a_tool_call(model, server):
    animal = {"type": "object", "properties": {"animal": {"enum": ["cat", "dog"]}}}
    animal |= {"required": ["animal"], "additionalProperties": False}
    tool = {"type": "function", "function": {"name": "pet", "parameters": animal, "strict": True}}
    # Random weights would write white space for ever.
    words = model.oracle.processor.tokenizer
    blank = {token: -100 for token in range(len(words)) if words.decode(token).isspace()}
    fields = {"tools": [tool], "tool_choice": tool, "ignore_eos": False, "logit_bias": blank}
    (choice,) = server.chat(CHAT, max_tokens=100, top_logprobs=2, **fields).choices
    assert choice.message.tool_calls, choice.message
    (call,) = choice.message.tool_calls
    assert json.loads(call.function.arguments)["animal"] in ("cat", "dog")
    assert_follows(model, choice)


def test_an_adapter_is_steered_and_read_and_shares_nothing_with_its_base(model, adapted, server):
    assert adapted.answer(CHAT, PTI) != model.oracle.answer(CHAT, PTI)
    for name, oracle in [("adapter", adapted), (MODEL, model.oracle)] * 2:
        assert server.answer(CHAT, model=name) == oracle.answer(CHAT, PTI)
    model.assert_detects(server, adapted, model="adapter")


def test_a_batch_steers_each_chat_with_an_image_and_names_the_others(model, server):
    chats = [ask(), [turn_by("user", "Hi")], ask("coffee", "What is it?")]
    body = {"messages": chats, "max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    response = server.http.post("/v1/chat/completions/batch", json=body).json()
    assert response["pti"] == {"applied": True, "vectors": "default", **PTI, "unsteered": [1]}
    for index in (0, 2):
        expected = model.oracle.answer(chats[index], PTI)
        assert response["choices"][index]["token_ids"] == expected.tokens


def test_each_continued_chat_of_a_batch_is_steered_from_where_it_opens(model, server):
    chats = [ask(), ask("coffee", "What is it?")]
    body = {"messages": [[*chat, turn_by("assistant", START)] for chat in chats], **CONTINUE}
    body |= {"max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    choices = server.http.post("/v1/chat/completions/batch", json=body).json()["choices"]
    expected = [model.oracle.answer(chat, PTI, forced=forced(model)).tokens for chat in chats]
    assert [choice["token_ids"] for choice in choices] == expected


def text_of(model, pti, first="", **kwargs):
    prompt, images = model.oracle.prompt(ask())
    tokens = model.oracle.complete(first + prompt, images, pti, **kwargs).tokens
    return model.oracle.processor.tokenizer.decode(tokens, skip_special_tokens=True)


def respond(server, *more, stream=False, **extra):
    content = [
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "input_text", "text": DESCRIBE},
    ]
    return server.client.responses.create(
        model=MODEL,
        input=[{"role": "user", "content": content}, *more],
        max_output_tokens=TOKENS,
        temperature=0,
        stream=stream,
        extra_body=extra,
    )


def test_the_responses_route(model, server):
    expected = partial(text_of, model, first="<|im_start|>")  # vLLM adds that on this route.
    steered, plain = respond(server), respond(server, pti=False)
    assert steered.pti["applied"] and "pti" not in plain.model_extra
    assert steered.output_text == expected(PTI) != expected(None) == plain.output_text

    first, *events = respond(server, stream=True)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert first.pti["applied"] and "".join(deltas) == steered.output_text

    start = {"type": "message", "role": "assistant", "id": "a", "status": "in_progress"}
    start["content"] = [{"type": "output_text", "text": START, "annotations": []}]
    assert respond(server, start).output_text == expected(PTI, forced=forced(model))


def test_the_messages_route(model, server):
    source = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}
    chat = [turn_by("user", {"type": "image", "source": source}, DESCRIBE)]
    body = {"model": MODEL, "messages": chat, "max_tokens": TOKENS, "temperature": 0}
    response = server.http.post("/v1/messages", json=body).json()
    assert response["pti"]["applied"] and response["content"][0]["text"] == text_of(model, PTI)
    stream = server.http.post("/v1/messages", json=body | {"stream": True}).text
    first, *events = (json.loads(data) for data in re.findall(r"^data: ({.*)", stream, re.M))
    texts = [event.get("delta", {}).get("text", "") for event in events]
    assert first["pti"]["applied"] and "".join(texts) == text_of(model, PTI)


def test_the_guards_on_images_are_in_place(model, server):
    chat = [turn_by("user", part_of(f"{server.url}/health"), DESCRIBE)]
    assert "is not public" in server.http.post("/v1/chat/completions", json={"messages": chat}).text
    for name in ("cat", "coffee"):
        named = [turn_by("user", image_part(name) | {"uuid": "1"}, DESCRIBE)]
        assert server.answer(named) == model.oracle.answer(ask(name), PTI)


def test_every_other_route_refuses_both_fields(server):
    checked = {"/v1/chat/completions", "/v1/sadt/detect", "/invocations"}
    steered = checked | {"/v1/chat/completions/batch", "/v1/responses", "/v1/messages"}
    routes = server.http.get("/openapi.json").json()["paths"]
    paths = {path for path, methods in routes.items() if "post" in methods}
    assert len(paths - steered) > 10
    for field, value, taken in (("pti", True, steered), ("sadt", "detect", checked)):
        for path in paths - taken:
            response = server.http.post(path, json={field: value})
            assert response.status_code == 400, path
            assert f"{field}: this route cannot" in response.text, path


def test_by_default_a_route_that_cannot_be_steered_refuses_an_image(model, server):
    chat = {"model": MODEL, "messages": ask("rocket"), "max_tokens": 1}
    rendered = server.http.post("/v1/chat/completions/render", json=chat).json()
    refused = server.http.post("/inference/v1/generate", json=rendered)
    assert refused.status_code == 400 and refused.json()["error"]["param"] == "pti"
    # The image must still work, although the engine never saw that request.
    assert server.answer(ask("rocket")) == model.oracle.answer(ask("rocket"), PTI)
    assert server.http.post("/inference/v1/generate", json=rendered | {"pti": False}).is_success


def test_sigterm_ends_the_server_while_a_client_still_waits(server):
    """This one must come last."""
    with server.chat(ask(), max_tokens=900, n=16, temperature=1, stream=True) as stream:
        next(stream)
        server.process.terminate()
        server.process.wait(30)
