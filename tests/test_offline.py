"""`vllm.LLM`, and what only a caller that bypasses the server can send."""

import pytest
from oracle import TOKENS, Answer
from photos import MODEL, ONE_TILE, ask, photo
from readings import SIGNALS, TEXT, WORDS, assert_agrees
from vllm import LLM, SamplingParams

from vllm_pti.errors import PTIError
from vllm_pti.offline import detect, engine_args, mitigate, steered

GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0, ignore_eos=True)
PTI = {"lambda_k_img": 0.2, "lambda_v_img": 0.5, "lambda_k_txt": 0.7, "lambda_v_txt": 0.9}
ORDER = {"vectors": "default", "strengths": PTI}


@pytest.fixture(scope="module")
def llm(vectors_file):
    llm = LLM(
        MODEL,
        dtype="float32",
        enforce_eager=True,
        block_size=32,
        max_model_len=256,
        mm_processor_kwargs=ONE_TILE,
        skip_mm_profiling=True,
        # Just enough for the longest request, so that a published block cannot be copied.
        num_gpu_blocks_override=9,
        **engine_args(vectors_file),
    )
    yield llm
    llm.llm_engine.engine_core.shutdown()


def to_answer(output):
    (choice,) = output.outputs
    logprobs = [
        step[token].logprob for token, step in zip(choice.token_ids, choice.logprobs, strict=True)
    ]
    return Answer(output.prompt_token_ids, list(choice.token_ids), logprobs)


def test_a_batch_equals_the_oracle(llm, oracle):
    mix = [PTI, False, PTI | {"lambda_v_img": -0.5}]
    outputs = llm.chat([ask()] * 3, [steered(llm, GREEDY, pti) for pti in mix])
    assert list(map(to_answer, outputs)) == [oracle.answer(ask(), pti) for pti in mix]
    assert GREEDY.extra_args is None


def test_a_request_that_fills_the_pool_is_edited_in_place_and_unpublished(llm, oracle):
    messages = ask(text="Describe this. " * 53)
    (before,) = llm.collective_rpc("pti_counts")
    (output,) = llm.chat(messages, steered(llm, GREEDY, PTI))
    (after,) = llm.collective_rpc("pti_counts")
    assert to_answer(output) == oracle.answer(messages, PTI)
    assert after["blocks_in_place"] - before.get("blocks_in_place", 0) == 4
    assert to_answer(llm.chat(messages, GREEDY)[0]) == oracle.answer(messages)


def test_a_row_that_is_both_gets_the_text_edit_first(llm, oracle):
    # One separator follows the image, so row N-2 is its last token.
    text = "<|im_start|>User:<image>"
    prompt = {"prompt": text, "multi_modal_data": {"image": photo("cat")}}
    (output,) = llm.generate(prompt, steered(llm, GREEDY, PTI))
    assert output.prompt_token_ids[-2] == oracle.model.config.image_token_id
    assert to_answer(output) == oracle.complete(text, [photo("cat")], PTI)


def test_bad_options_raise_before_anything_is_sent(llm):
    with pytest.raises(PTIError, match=r"pti\.lamda_k: unknown key"):
        steered(llm, GREEDY, {"lamda_k": 1})
    with pytest.raises(PTIError, match="choose from default, paper"):
        steered(llm, GREEDY, {"vectors": "missing"})


def test_an_engine_without_the_hooks_is_refused(llm, monkeypatch):
    other = object.__new__(LLM)
    other.llm_engine = llm.llm_engine
    monkeypatch.setattr(llm.llm_engine.vllm_config.scheduler_config, "scheduler_cls", None)
    with pytest.raises(PTIError, match="engine_args"):
        steered(other, GREEDY)


@pytest.mark.parametrize(
    "order, cause",
    [
        (None, "valid dictionary"),
        ("x", "valid dictionary"),
        ({"vectors": "default"}, "strengths: Field required"),
        (ORDER | {"vectors": "missing"}, "no such vectors"),
        (ORDER | {"strengths": PTI | {"lambda_k_img": float("nan")}}, "finite"),
        (ORDER | {"prompt_length": 10**6}, "prompt length"),
        (ORDER | {"prompt_length": -1}, "prompt length"),
        (ORDER | {"prompt_length": 30}, "a token after its last image"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_forged_order_fails_alone_and_says_why(llm, oracle, order, cause):
    forged = SamplingParams(max_tokens=1, extra_args={"vllm_pti": order})
    bad, good = llm.chat([ask()] * 2, [forged, steered(llm, GREEDY, PTI)])
    assert (bad.outputs[0].finish_reason, list(bad.outputs[0].token_ids)) == ("error", [])
    assert cause in bad.outputs[0].stop_reason
    assert to_answer(good) == oracle.answer(ask(), PTI)


def test_detection_of_texts_and_of_the_models_own_answer(llm, oracle):
    (own,) = llm.chat(ask(), SamplingParams(temperature=0, max_tokens=16))[0].outputs
    reports = detect(llm, [ask()] * 3, [TEXT, "", own], pti=PTI, **SIGNALS)
    assert_agrees(reports[0].to_json(), list(oracle.read(ask(), TEXT, WORDS, PTI)))
    assert not reports[1].checked
    assert ("cat", False) in [(found.name, found.hallucinated) for found in reports[2].objects]
    with pytest.raises(PTIError, match=r"sadt\.treshold: unknown key"):
        detect(llm, [ask()], [TEXT], treshold=1)
    with pytest.raises(PTIError, match=r"no vectors file with a detector .* `vllm-pti calibrate`"):
        detect(llm, [ask()], [TEXT])


def test_more_checks_than_are_probed_at_once_keep_their_order(llm):
    names = ["cat", "dog", "cup", "bus", "bed", "car", "cow", "kite", "boat"]
    reports = detect(llm, [ask()] * len(names), [f"A {name}." for name in names], method="ask")
    assert [found.name for report in reports for found in report.objects] == names


def test_a_rewind_goes_on_from_the_doubted_word_as_the_oracle_does(llm, oracle):
    params = steered(llm, SamplingParams(temperature=0, max_tokens=16), PTI)
    (own,) = llm.chat(ask(), params)[0].outputs
    options = {"method": "ask", "objects": ["cat"], "threshold": 0, "strategy": "rewind"}
    ((final, report),) = mitigate(llm, [ask()], [own], params, pti=PTI, **options)
    assert report.original.text == own.text and report.objects == []
    (cat,) = oracle.processor.tokenizer.encode(" cat")
    at = own.token_ids.index(cat)
    assert final.token_ids[:at] == own.token_ids[:at] and final.token_ids[at] != cat
    rest = oracle.answer(ask(), PTI, forced=final.token_ids[: at + 1], tokens=3).tokens
    assert final.token_ids[at + 1 : at + 4] == rest


PROBE = {"id": "a", "answer_length": 0, "objects": [(5, 0)], "lens_norm": True}
PROBE |= {"attention_layers": [0], "lens_layers": [30]}


@pytest.mark.parametrize(
    "change",
    [
        {"answer_length": 80},
        {"objects": [(10**6, 0)]},
        {"objects": [(5, 1)]},
        {"attention_layers": [30]},
        {"lens_layers": [31]},
        {"lens_layers": [0] * 300_000},
        {"states": [500]},
        {"whole_logits_at": 64},
        {"id": None},
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_forged_probe_fails_alone(llm, change):
    probes = [PROBE | change, PROBE]
    params = [SamplingParams(max_tokens=2, extra_args={"vllm_pti_probe": p}) for p in probes]
    outputs = llm.chat([ask()] * 2, params)
    assert [output.outputs[0].finish_reason for output in outputs] == ["error", "length"]
    assert [bool(llm.collective_rpc("pti_reading", args=("a",))[0]) for _ in "12"] == [True, False]
