"""`--pti-default`, with the shipped vectors."""

from photos import MODEL, ask, turn_by
from servers import to_answer

from vllm_pti.catalog import shipped


def test_only_false_turns_it_off_and_no_route_is_quietly_unsteered(default_server, oracle):
    server = default_server
    image = {"type": "input_image", "image_url": ask()[0]["content"][0]["image_url"]["url"]}
    inputs = [{"role": "user", "content": [image | {"detail": "auto"}]}]
    body = {"model": MODEL, "input": inputs, "max_output_tokens": 1}
    refused = server.http.post("/v1/responses", json=body)
    assert refused.status_code == 400 and refused.json()["error"]["param"] == "pti"

    # The same image must still work, although the engine never saw the refused request.
    (listed, _) = server.http.get("/v1/pti/vectors").json()["data"]
    file = shipped(MODEL)["default"]
    for extra in ({}, {"pti": None}):
        response = server.chat(ask(), **extra)
        assert response.pti == {"applied": True, "vectors": "default", **listed["recommended"]}
        assert to_answer(response) == oracle.answer(ask(), response.pti, file=file)
    assert server.answer(ask(), pti=False) == oracle.answer(ask()) != to_answer(response)
    assert not server.chat([turn_by("user", "Hi")]).pti["applied"]

    assert server.http.post("/v1/responses", json=body | {"pti": False}).is_success
    assert server.client.completions.create(model=MODEL, prompt="Hi", max_tokens=1).choices


def test_the_api_key_guards_the_plugins_routes(default_server):
    wrong = {"authorization": "Bearer wrong"}
    assert default_server.http.get("/v1/pti/vectors", headers=wrong).status_code == 401
    response = default_server.http.post("/v1/chat/completions", json={"pti": 1}, headers=wrong)
    assert response.status_code == 401
