import pytest
import torch

from vllm_pti.precision import chosen_dtype


@pytest.mark.parametrize(
    "capabilities, gpu, expected",
    [
        ({"avx2": True, "avx512_bf16": False, "amx_bf16": False}, False, "float32"),
        ({"avx2": True, "avx512_bf16": False}, True, "auto"),
        ({"avx512_bf16": True, "amx_bf16": False}, False, "auto"),
        ({"neon": True, "bf16": True}, False, "auto"),
    ],
)
def test_auto_is_never_emulated_and_a_choice_stands(monkeypatch, capabilities, gpu, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    assert chosen_dtype("auto") == expected
    assert chosen_dtype("bfloat16") == "bfloat16"
