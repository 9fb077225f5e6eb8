"""`vllm-pti serve`, one request at a time, against the oracle and against stock vLLM."""

import json
from importlib.resources import files

import pytest
from oracle import DIRECTIONS, Answer
from photos import DESCRIBE, MODEL, ask, image_part, turn_by
from servers import BLOCK_SIZE, serve, to_answer

RECOMMENDED = {"lambda_k_img": 0.1, "lambda_v_img": 0.4, "lambda_k_txt": 0.2, "lambda_v_txt": 0.3}
ZEROS = dict.fromkeys(DIRECTIONS, 0)
TEXT_ONLY = [turn_by("user", "Name a colour.")]


@pytest.fixture(scope="module")
def stock():
    """What `vllm serve` does with the package installed and unused."""
    with serve("vllm", "--enable-scale-out") as server:
        return {
            "image": server.answer(ask()),
            "text": server.answer(TEXT_ONLY),
            "sampled": server.answer(ask(), temperature=1, seed=7),
            "given pti": server.chat(ask(), pti=True),
            "routes": server.http.get("/openapi.json").json()["paths"],
            "log": server.log.read_text(),
        }


@pytest.fixture(scope="module")
def server(stock, vectors_file):
    flags = ["--trust-request-mm-kwargs", "--enable-scale-out"]
    with serve("vllm-pti", "--vectors", vectors_file, *flags) as server:
        yield server


def test_installed_and_unused_it_changes_nothing(stock, oracle):
    assert stock["image"] == oracle.answer(ask())
    assert to_answer(stock["given pti"]) == stock["image"]
    assert "pti" not in stock["given pti"].model_extra
    assert "/v1/pti/vectors" not in stock["routes"]
    assert "vllm_pti" not in stock["log"]


def test_the_stock_routes_keep_their_schemas(server, stock):
    routes = server.http.get("/openapi.json").json()["paths"]
    assert routes.pop("/v1/pti/vectors") and routes.pop("/v1/sadt/detect")
    chat = routes["/v1/chat/completions"]["post"]["responses"]["200"]["content"]
    assert chat["application/json"]["schema"].pop("$ref").endswith("PTISteeredChat")
    assert routes == stock["routes"]


@pytest.mark.parametrize(
    "fields", [*([field] for field in DIRECTIONS), list(DIRECTIONS)], ids="+".join
)
def test_steering_equals_the_oracle_from_the_first_token(server, oracle, stock, fields):
    pti = ZEROS | dict.fromkeys(fields, 0.6 if len(fields) == 1 else 0.3)
    response, expected = server.chat(ask(), pti=pti), oracle.answer(ask(), pti)
    assert to_answer(response) == expected
    assert response.pti == {"applied": True, "vectors": "default", **pti}
    # An engine that skipped the edit, or made it a token late, could not have passed.
    assert abs(expected.logprobs[0] - stock["image"].logprobs[0]) > 0.005


def test_true_uses_the_recommended_strengths(server, oracle):
    response = server.chat(ask(), pti=True)
    assert response.pti == {"applied": True, "vectors": "default", **RECOMMENDED}
    assert to_answer(response) == oracle.answer(ask(), RECOMMENDED)


def test_strong_steering_changes_the_first_token(server, oracle, stock):
    response = server.chat(ask(), pti={"scale": 10})
    assert to_answer(response) == oracle.answer(ask(), response.pti)
    assert response.choices[0].token_ids[0] != stock["image"].tokens[0]


def test_shipped_vectors_are_chosen_by_name(server, oracle):
    response = server.chat(ask(), pti={"vectors": "paper"})
    file = files("vllm_pti.steering_vectors") / "SmolVLM-256M-Instruct.paper.safetensors"
    assert response.pti["applied"] and response.pti["vectors"] == "paper"
    assert to_answer(response) == oracle.answer(ask(), response.pti, file=str(file))


@pytest.mark.parametrize("extra", [{}, {"pti": None}, {"pti": False}], ids=str)
def test_without_pti_the_answer_is_stock_vllms(server, stock, extra):
    server.chat(ask(), pti=True, max_tokens=1)
    response = server.chat(ask(), **extra)
    assert to_answer(response) == stock["image"]
    assert "pti" not in response.model_extra


@pytest.mark.parametrize(
    "messages, pti, kind, reason",
    [
        (ask(), ZEROS, "image", "all four strengths are zero"),
        (ask(), {"scale": 0}, "image", "all four strengths are zero"),
        (TEXT_ONLY, True, "text", "the request has no image"),
    ],
    ids=["zeros", "scale", "no image"],
)
def test_an_unsteered_answer_is_stock_vllms_and_says_why(
    server, stock, messages, pti, kind, reason
):
    response = server.chat(messages, pti=pti)
    assert to_answer(response) == stock[kind]
    assert response.pti == {"applied": False, "vectors": "default", **ZEROS, "reason": reason}


CHATS = {
    "several images": [turn_by("user", image_part("cat"), "and", image_part("coffee"), DESCRIBE)],
    "one image twice": [turn_by("user", image_part("cat"), image_part("cat"), DESCRIBE)],
    "image last": [turn_by("user", DESCRIBE, image_part("cat"))],
    "system prompt": [turn_by("system", "You answer with care. " * 20), *ask()],
    "several turns": [*ask(), turn_by("assistant", "A cat."), turn_by("user", "And its eyes?")],
    "literal placeholder": ask(text="What does <image> mean, and what is shown?"),
}


@pytest.mark.parametrize("name", CHATS)
def test_each_shape_of_chat_equals_the_oracle(server, oracle, name):
    assert server.answer(CHATS[name], pti=True) == oracle.answer(CHATS[name], RECOMMENDED)


def test_steering_follows_a_picture_that_a_literal_placeholder_moved(server, oracle):
    # vLLM puts the picture at the first `<image>`, whoever wrote it.
    sent = [turn_by("user", "See <image> here.", image_part("cat"))]
    seen = [turn_by("user", "See ", image_part("cat"), " here.<image>")]
    assert server.answer(sent, pti=True) == oracle.answer(seen, RECOMMENDED)


def test_tiles_are_steered_and_the_separators_between_them_are_not(server, oracle):
    tiles = {"do_image_splitting": True, "size": {"longest_edge": 1024}}
    expected = oracle.answer(ask(), RECOMMENDED, preprocessing=tiles)
    assert len(expected.prompt) > 5 * 64
    assert server.answer(ask(), pti=True, mm_processor_kwargs=tiles) == expected


@pytest.mark.parametrize("offset", [BLOCK_SIZE - 2, BLOCK_SIZE - 1, 0, 1])
def test_the_text_row_at_each_edge_of_a_block(server, oracle, offset):
    padding = (offset - (oracle.length(ask()) - 2)) % BLOCK_SIZE
    messages = ask(text=DESCRIBE + " now" * padding)
    steered = oracle.answer(messages, RECOMMENDED)
    assert (len(steered.prompt) - 2) % BLOCK_SIZE == offset
    # Each reads what the one before it left in the prefix cache.
    assert server.answer(messages, pti=True) == steered
    assert server.answer(messages) == oracle.answer(messages)
    assert server.answer(messages, pti=True) == steered


def test_a_later_turn_does_not_inherit_a_steered_answers_cache(server, oracle):
    first = server.chat(ask(), pti=True, max_tokens=2 * BLOCK_SIZE)
    reply = turn_by("assistant", first.choices[0].message.content.strip())
    messages = [*ask(), reply, turn_by("user", "Go on.")]
    expected, shared = oracle.answer(messages), len(first.prompt_token_ids) + BLOCK_SIZE
    assert (
        expected.prompt[:shared] == (first.prompt_token_ids + first.choices[0].token_ids)[:shared]
    )
    assert server.answer(messages) == expected


def test_each_of_n_sampled_choices_is_steered(server, oracle):
    response = server.chat(ask(), pti=True, n=3, temperature=1, top_k=1)
    assert [to_answer(response, index) for index in range(3)] == 3 * [
        oracle.answer(ask(), RECOMMENDED)
    ]


def test_a_seed_draws_what_it_draws_on_stock_vllm(server, stock):
    faint = {"scale": 1e-6}
    assert server.answer(ask(), pti=faint, temperature=1, seed=7) == stock["sampled"]
    assert stock["sampled"] != stock["image"]


def test_prompt_logprobs_are_the_plain_models(server):
    def scores(**extra):
        response = server.chat(ask(), prompt_logprobs=0, max_tokens=1, **extra)
        return [entry["logprob"] for row in response.prompt_logprobs[1:] for entry in row.values()]

    assert scores(pti=True) == pytest.approx(scores(), abs=1e-3)


def test_a_stream_is_steered_and_reports_on_its_first_chunk(server, oracle):
    chunks = list(server.chat(ask(), pti=True, stream=True))
    assert chunks[0].pti == {"applied": True, "vectors": "default", **RECOMMENDED}
    assert not any("pti" in chunk.model_extra for chunk in chunks[1:])
    choices = [chunk.choices[0] for chunk in chunks[1:]]
    tokens = [token for choice in choices for token in choice.token_ids]
    logprobs = [token.logprob for choice in choices for token in choice.logprobs.content]
    assert Answer(chunks[0].prompt_token_ids, tokens, logprobs) == oracle.answer(ask(), RECOMMENDED)


def test_a_continued_message_is_steered_from_where_it_opens(server, oracle):
    start = "In this picture there is a"
    forced = oracle.processor.tokenizer.encode(f" {start}", add_special_tokens=False)
    messages = [*ask("rocket"), turn_by("assistant", start)]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    expected = oracle.answer(ask("rocket"), RECOMMENDED, forced=forced)
    assert server.answer(messages, pti=True, **flags) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_beam_search_keeps_the_prompts_boundary(server, oracle, stream):
    response = server.chat(ask(), pti=True, use_beam_search=True, max_tokens=4, stream=stream)
    first, *_, last = list(response) if stream else [response] * 2
    expected = oracle.answer(ask(), RECOMMENDED, tokens=4)
    logprobs = [token.logprob for token in last.choices[0].logprobs.content]
    assert first.pti["applied"]
    assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def post(server, path="/v1/chat/completions", **fields):
    body = {"model": MODEL, "messages": ask(), "max_tokens": 1, "temperature": 0, **fields}
    headers = {"content-type": "application/json"}
    return server.http.post(path, content=json.dumps(body), headers=headers)


def assert_refused(response, field):
    assert response.status_code == 400
    error = response.json()["error"]
    assert {"message", "type", "param", "code"} <= error.keys()
    assert error["param"] == field and field in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "pti, field",
    [
        ("true", "pti"),
        (1, "pti"),
        (0, "pti"),
        ([], "pti"),
        ({"lamda_k": 0.1}, "pti.lamda_k"),
        ({"prompt_length": 5}, "pti.prompt_length"),
        ({"lambda_k": "0.1"}, "pti.lambda_k"),
        ({"lambda_k": True}, "pti.lambda_k"),
        ({"lambda_v": float("nan")}, "pti.lambda_v"),
        ({"lambda_v_img": float("inf")}, "pti.lambda_v_img"),
        ({"lambda_k_txt": -10.5}, "pti.lambda_k_txt"),
        ({"lambda_k_txt": 10**400}, "pti.lambda_k_txt"),
        ({"lambda_v": 6, "scale": 2}, "pti.scale"),
        ({"vectors": "missing"}, "pti.vectors"),
        ({"vectors": 3}, "pti.vectors"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_pti_gets_a_400_that_names_the_field(server, pti, field, stream):
    assert_refused(post(server, pti=pti, stream=stream), field)


@pytest.mark.parametrize("value", ["x", 1, 1e308, [1, "a"], {"vectors": "default"}], ids=str)
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_nothing_in_vllm_xargs_kills_the_engine(server, path, value):
    inputs = {"prompt": "Hi", "input": "Hi", "max_output_tokens": 1}
    for key in ("vllm_pti", "pti", "pti_lambda_k", "kv_transfer_params", "ec_transfer_params"):
        assert_refused(post(server, path, vllm_xargs={key: value}, **inputs), f"vllm_xargs.{key}")
    for key in ("kv_cache_report_mode", "session_id", "anything"):
        assert post(server, path, vllm_xargs={key: value}, **inputs).status_code in (200, 400)
    assert post(server, pti=True, vllm_xargs={"anything": 1}).json()["pti"]["applied"]


def test_an_order_cannot_be_sent_as_raw_sampling_parameters(server):
    sampling = {"max_tokens": 1, "extra_args": {"vllm_pti": {"vectors": 1}}}
    body = {"token_ids": [1, 2, 3], "sampling_params": sampling}
    assert_refused(server.http.post("/inference/v1/generate", json=body), "extra_args.vllm_pti")
    assert post(server).is_success


def test_invocations_is_the_chat_route(server, oracle):
    body = post(server, "/invocations", pti=True, logprobs=True).json()
    logprob = body["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert body["pti"]["applied"]
    assert logprob == pytest.approx(oracle.answer(ask(), RECOMMENDED).logprobs[0], abs=1e-3)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"pti": true}'])
def test_a_malformed_body_gets_a_400(server, body):
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert response.status_code == 400


def test_the_loaded_vectors_are_listed(server):
    default, paper = server.http.get("/v1/pti/vectors").json()["data"]
    assert (default["name"], default["default"], default["model"]) == ("default", True, MODEL)
    assert default["recommended"] == RECOMMENDED
    assert default["shape"] == {"layers": 30, "kv_heads": 3, "head_dim": 64}
    assert (paper["name"], paper["default"], paper["made"]["by"]) == ("paper", False, "extract")
