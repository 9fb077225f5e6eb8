"""`--pti-default`, with the shipped vectors."""

from photos import MODEL, ask, turn_by
from servers import to_answer

from vllm_pti.catalog import shipped


def test_only_false_turns_it_off(default_server, oracle):
    server = default_server
    (listed, _) = server.http.get("/v1/pti/vectors").json()["data"]
    file = shipped(MODEL)["default"]
    for extra in ({}, {"pti": None}):
        response = server.chat(ask(), **extra)
        assert response.pti == {"applied": True, "vectors": "default", **listed["recommended"]}
        assert to_answer(response) == oracle.answer(ask(), response.pti, file=file)
    assert server.answer(ask(), pti=False) == oracle.answer(ask()) != to_answer(response)
    assert not server.chat([turn_by("user", "Hi")]).pti["applied"]

    assert server.client.completions.create(model=MODEL, prompt="Hi", max_tokens=1).choices
