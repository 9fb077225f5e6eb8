"""A server that could not steer rightly does not start, and says why."""

import numpy as np
import pytest
from photos import MODEL
from servers import FLAGS, HOOK_FLAGS, failure_of
from transformers import AutoConfig
from vllm import EngineArgs
from vllm.v1.core.sched.scheduler import Scheduler

from vllm_pti.engine import names, startup
from vllm_pti.engine.scheduler import PTIScheduler
from vllm_pti.errors import PTIError
from vllm_pti.launch import enable_plugin
from vllm_pti.offline import engine_args
from vllm_pti.vectors import Metadata, Vectors


def last_line(log):
    return log.strip().splitlines()[-1]


@pytest.mark.matrix
def test_a_missing_vectors_file(tmp_path):
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "absent.safetensors")
    assert "absent.safetensors does not exist" in last_line(log)


def test_a_wrong_shaped_vectors_file(tmp_path):
    Vectors(np.ones((4, 32, 5, 64)), Metadata(model=MODEL)).save(tmp_path / "wide")
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "wide")
    assert f"has shape [32, 5, 64], but {MODEL} has [30, 3, 64]" in last_line(log)


@pytest.mark.matrix
def test_a_truncated_vectors_file(tmp_path, vectors_file):
    (tmp_path / "cut").write_bytes(vectors_file.read_bytes()[:-100])
    log = failure_of("vllm-pti", MODEL, "--vectors", tmp_path / "cut")
    assert "cut is truncated" in last_line(log)


def test_a_model_without_vectors_says_how_to_make_them(tmp_path, oracle):
    oracle.model.config.save_pretrained(tmp_path / "my-model")
    log = failure_of("vllm-pti", tmp_path / "my-model")
    assert f"`vllm-pti extract {tmp_path / 'my-model'} --coco DIR -o FILE`" in last_line(log)


@pytest.mark.matrix
def test_a_plugin_that_fails_to_import(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['vllm_pti.server.ticket'] = None"
    )
    env = {"VLLM_PLUGINS": "pti", "PYTHONPATH": str(tmp_path)}
    log = failure_of("vllm", MODEL, *FLAGS, *HOOK_FLAGS, "--enforce-eager", env=env)
    assert "`pti` endpoint plugin failed to load: ModuleNotFoundError" in log


@pytest.mark.matrix
def test_the_plugin_without_the_engine_hooks():
    log = failure_of("vllm", MODEL, *FLAGS, "--enforce-eager", env={"VLLM_PLUGINS": "pti"})
    assert f"Steering needs {' '.join(HOOK_FLAGS[:2])}" in log


@pytest.mark.parametrize(
    "args, cause",
    [
        ({"additional_config": {"pti": {"vector": []}}}, "pti.vector: unknown key"),
        ({"worker_cls": "auto"}, "Steering needs --worker-cls"),
        ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "--kv-cache-dtype int8_per_token_head"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"kv_offloading_size": 1}, "KV connectors"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.each_release
def test_a_configuration_that_cannot_steer_is_refused_by_name(args, cause):
    config = EngineArgs(MODEL, **engine_args() | args).create_engine_config()
    with pytest.raises(PTIError, match=cause):
        startup.start(config)


@pytest.mark.each_release
@pytest.mark.parametrize(
    "part, name, value, cause",
    [
        ("parallel_config", "decode_context_parallel_size", 2, "--decode-context-parallel-size"),
        ("parallel_config", "prefill_context_parallel_size", 2, "--prefill-context-parallel-size"),
        ("parallel_config", "distributed_executor_backend", "my.Own", "-executor-backend my.Own"),
        ("model_config", "runner_type", "pooling", "--runner pooling"),
    ],
)
def test_what_only_other_machines_can_configure_is_refused_by_name(part, name, value, cause):
    config = EngineArgs(MODEL, **engine_args()).create_engine_config()
    setattr(getattr(config, part), name, value)
    with pytest.raises(PTIError, match=cause):
        startup.start(config)


@pytest.mark.each_release
@pytest.mark.parametrize(
    "family, architecture, cause",
    [
        ("deepseek_v3", "DeepseekV3ForCausalLM", "latent attention"),
        ("qwen3_next", "Qwen3NextForCausalLM", "Mamba"),
    ],
)
def test_a_model_whose_cache_has_no_rows_to_edit_is_refused(family, architecture, cause, tmp_path):
    AutoConfig.for_model(family, architectures=[architecture]).save_pretrained(tmp_path)
    args = EngineArgs(str(tmp_path), skip_tokenizer_init=True, max_model_len=512, **engine_args())
    with pytest.raises(PTIError, match=cause):
        startup.start(args.create_engine_config())


def test_the_hooks_without_the_plugin():
    config = EngineArgs(MODEL, **engine_args() | {"additional_config": {}}).create_engine_config()
    with pytest.raises(PTIError, match="set VLLM_PLUGINS=pti"):
        startup.check_front_end(config)


def test_an_untested_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(names, "version", lambda name: "0.320.1")
    with pytest.raises(PTIError, match=r"needs vLLM 0\.32 or 0\.36, not 0\.320\.1"):
        names.check_version()


def test_a_private_name_that_vllm_has_lost_stops_the_scheduler(monkeypatch):
    monkeypatch.delattr(Scheduler, "_free_request")
    config = EngineArgs(MODEL, **engine_args()).create_engine_config()
    with pytest.raises(PTIError, match="the scheduler class lacks _free_request"):
        PTIScheduler(config)


def test_serve_leaves_other_plugins_as_they_were(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "mine")
    enable_plugin()
    assert startup.envs.VLLM_PLUGINS == ["mine", "pti"]
    monkeypatch.delenv("VLLM_PLUGINS")
    enable_plugin()
    assert {"lora_filesystem_resolver", "pti"} <= set(startup.envs.VLLM_PLUGINS)
