"""The edit, in caches that vLLM lays out and that its GPU backends' own code writes.

Without a GPU, vLLM's Triton write kernel runs interpreted, and stands in for its CUDA twin.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from edit_checks import (
    BLOCKS,
    DEVICE,
    HAS_KERNEL,
    HEADS,
    LAYERS,
    check_edit,
    run_interpreted,
)
from servers import V2
from triton.runtime import interpreter
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.ops import triton_reshape_and_cache_flash as ops
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_pti.engine.layers import stored

pytestmark = pytest.mark.each_release

BLOCK, DIM = 8, 16
BACKENDS = {
    "flash_attn": "FlashAttentionImpl",
    "flashinfer": "FlashInferImpl",
    "triton_attn": "TritonAttentionImpl",
}


def to_float8(values, *dtypes_and_rounding):
    """The interpreter's own conversion loses the carry when it rounds up to a power of two."""
    return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    if DEVICE == "cuda" or "TRITON_INTERPRET" not in os.environ:
        return
    monkeypatch.setattr(interpreter, "_convert_float", to_float8)
    write = ops.triton_reshape_and_cache_flash
    monkeypatch.setattr(ops, "_is_supported_kv_cache_dtype", lambda dtype: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.ops, "_C_cache_ops", MagicMock(reshape_and_cache_flash=write), False)
    flash = import_module("vllm.v1.attention.backends.flash_attn")
    monkeypatch.setattr(flash, "reshape_and_cache_flash", write, raising=False)
    if "flashinfer" not in sys.modules and not find_spec("flashinfer"):
        for part in ("", ".decode", ".prefill", ".utils"):
            monkeypatch.setitem(sys.modules, f"flashinfer{part}", MagicMock(FP4Tensor=object))


def vllm_cache(backend, layout, cache_dtype, split=1):
    """Its layers have scales of their own, and begin part of the way into their buffer."""
    dtype = torch.uint8 if cache_dtype == "fp8" else torch.float16
    spec = AttentionSpec(block_size=BLOCK * split, num_kv_heads=HEADS, head_size=DIM, dtype=dtype)
    blocks, offset = BLOCKS // split, 256
    size = offset + LAYERS * blocks * spec.page_size_bytes
    strides = compute_layout_strides(spec, blocks, LAYERS, layout)
    tensor = KVCacheTensor(size, list(map(str, range(LAYERS))), *strides[:2], offset)
    raw = torch.zeros(size, dtype=torch.int8, device=DEVICE)
    layers = [
        SimpleNamespace(
            kv_cache=view,
            kv_cache_dtype=cache_dtype,
            _k_scale=torch.tensor(0.7 + index, device=DEVICE),
            _v_scale=torch.tensor(1.3 + index, device=DEVICE),
        )
        for index, view in enumerate(
            create_kv_cache_views(raw, spec, blocks, layout, tensor, BLOCK)
        )
    ]
    impl = SimpleNamespace(
        attn_type=AttentionType.DECODER,
        head_size=DIM,
        kv_cache_dtype=cache_dtype,
        cache_dtype=cache_dtype,
        fp8_dtype=torch.float8_e4m3fn,
        kv_sharing_target_layer_name=None,
        **dict.fromkeys(["nvfp4_fa2", "is_kvcache_nvfp4"], False),
        **dict.fromkeys(["_is_per_token_head_quant", "_set_kv_ptr_range"], False),
    )
    update = getattr(import_module(f"vllm.v1.attention.backends.{backend}"), BACKENDS[backend])

    def write(index, keys, values, slots):
        layer = layers[index]
        update.do_kv_cache_update(impl, layer, keys.half(), values.half(), layer.kv_cache, slots)

    return list(map(stored, layers)), write


if HAS_KERNEL:

    @pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
    @pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"], ids=["NHD", "HND"])
    @pytest.mark.parametrize("backend", BACKENDS)
    def test_each_backend(backend, layout, cache_dtype):
        from vllm_pti.gpu_kernel import GPUKernel

        layers, write = vllm_cache(backend, KVCacheLayout[layout], cache_dtype)
        check_edit(layers, write, use_kernel=DEVICE == "cpu" or GPUKernel.takes(layers[0]))

    @pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
    def test_each_layout(layout):
        split = 2 if layout.is_layer_compact and layout.is_block_compact else 1
        check_edit(*vllm_cache("triton_attn", layout, "auto", split), use_kernel=True)

else:

    @pytest.mark.matrix
    def test_under_tritons_interpreter():
        run_interpreted(__file__, env=V2)
