"""A server that could not steer rightly does not start, and says why."""

import numpy as np
import pytest
from photos import MODEL
from servers import FLAGS, HOOK_FLAGS, failure_of
from vllm import EngineArgs

from vllm_pti.engine import startup
from vllm_pti.errors import PTIError
from vllm_pti.launch import enable_plugin
from vllm_pti.offline import engine_args
from vllm_pti.vectors import Metadata, Vectors


def last_line(log):
    return log.strip().splitlines()[-1]


def test_a_missing_vectors_file(tmp_path):
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "absent.safetensors")
    assert "absent.safetensors does not exist" in last_line(log)


def test_a_wrong_shaped_vectors_file(tmp_path):
    Vectors(np.ones((4, 32, 5, 64)), Metadata(model=MODEL)).save(tmp_path / "wide")
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "wide")
    assert f"has shape [32, 5, 64], but {MODEL} has [30, 3, 64]" in last_line(log)


def test_a_truncated_vectors_file(tmp_path, vectors_file):
    (tmp_path / "cut").write_bytes(vectors_file.read_bytes()[:-100])
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "cut")
    assert "cut is truncated" in last_line(log)


def test_a_model_without_vectors_says_how_to_make_them(tmp_path, oracle):
    oracle.model.config.save_pretrained(tmp_path / "my-model")
    log = failure_of("vllm-pti", tmp_path / "my-model")
    assert f"`vllm-pti extract {tmp_path / 'my-model'} --coco DIR -o FILE`" in last_line(log)


def test_a_plugin_that_fails_to_import(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['vllm_pti.server.ticket'] = None"
    )
    env = {"VLLM_PLUGINS": "pti", "PYTHONPATH": str(tmp_path)}
    log = failure_of("vllm", MODEL, *FLAGS, *HOOK_FLAGS, env=env)
    assert "`pti` endpoint plugin failed to load: ModuleNotFoundError" in log


def test_the_plugin_without_the_engine_hooks():
    log = failure_of("vllm", MODEL, *FLAGS, "--enforce-eager", env={"VLLM_PLUGINS": "pti"})
    assert f"Steering needs {' '.join(HOOK_FLAGS[:2])}" in log


@pytest.mark.parametrize(
    "args, cause",
    [
        ({"additional_config": {}}, "set VLLM_PLUGINS=pti"),
        ({"additional_config": {"pti": {"vector": []}}}, "pti.vector: unknown key"),
        ({"worker_cls": "auto"}, "Steering needs --worker-cls"),
        ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kv_offloading_size": 1}, "KV connectors"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_configuration_that_cannot_steer_is_refused_by_name(args, cause):
    config = EngineArgs(MODEL, **engine_args() | args).create_engine_config()
    with pytest.raises(PTIError, match=cause):
        startup.start(config)


def test_an_untested_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(startup, "version", lambda name: "0.320.1")
    with pytest.raises(PTIError, match=r"needs vLLM 0\.32\.x, and this is 0\.320\.1"):
        startup.check_version()


def test_serve_leaves_other_plugins_as_they_were(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "mine")
    enable_plugin()
    assert startup.envs.VLLM_PLUGINS == ["mine", "pti"]
    monkeypatch.delenv("VLLM_PLUGINS")
    enable_plugin()
    assert {"lora_filesystem_resolver", "pti"} <= set(startup.envs.VLLM_PLUGINS)
