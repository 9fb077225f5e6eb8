import os
from functools import cache

import pytest
import torch
from oracle import Oracle
from photos import MODEL, write_coco
from servers import API_KEY, serve
from tiny import Tiny

from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors

os.environ.pop("VLLM_PLUGINS", None)
os.environ.update(
    VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_NUM_OF_RESERVED_CPU="0", VLLM_NO_USAGE_STATS="1"
)
# A GPU otherwise rounds float32 products to ten bits, which is past the oracle's tolerance.
os.environ.update(NVIDIA_TF32_OVERRIDE="0", TRITON_F32_DEFAULT="ieee")


@pytest.fixture(scope="session")
def vectors_file(tmp_path_factory):
    """Random directions, with a different length in each head, as fitted ones have."""
    random = torch.Generator().manual_seed(0)
    directions = torch.randn(4, 30, 3, 64, generator=random) / 8
    directions *= 0.5 + torch.rand(4, 30, 3, 1, generator=random)
    recommended = Strengths(lambda_k_img=0.1, lambda_v_img=0.4, lambda_k_txt=0.2, lambda_v_txt=0.3)
    path = tmp_path_factory.mktemp("vectors") / "random.safetensors"
    Vectors(directions.numpy(), Metadata(model=MODEL, recommended=recommended)).save(path)
    return path


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives a tiny model by its family's name."""
    return cache(lambda name: Tiny(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def oracle(vectors_file):
    return Oracle(vectors_file)


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path)


@pytest.fixture(scope="session")
def default_server():
    """Idle, it costs other tests memory and no time."""
    flags = ["--pti-default", "--api-key", API_KEY, "--allowed-media-domains", "localhost", "*"]
    with serve("vllm-pti", *flags, "--max-request-mb=32") as server:
        yield server
