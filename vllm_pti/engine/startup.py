"""What is read and checked when an engine starts."""

from importlib.metadata import entry_points
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.plugins import ENDPOINT_PLUGINS_GROUP

from vllm_pti.catalog import Catalog
from vllm_pti.engine.names import check_version
from vllm_pti.errors import PTIError, parse
from vllm_pti.settings import HOOKS, PLUGIN, Settings

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
EXECUTORS = (None, "uni", "mp", "ray", "external_launcher")

logger = init_logger(f"vllm.{__name__}")


def read_settings(additional_config: Any) -> Settings:
    return parse(Settings, additional_config.get(PLUGIN, {}), f"additional_config.{PLUGIN}")


def cache_shape(model: ModelConfig) -> tuple[int, int, int]:
    if not model.is_multimodal_model:
        raise PTIError(f"{model.model} takes no images, so there is nothing to steer.")
    layers = model.get_total_num_hidden_layers()
    return layers, model.get_total_num_kv_heads(), model.get_head_size()


def load_catalog(settings: Settings, model: ModelConfig) -> Catalog:
    catalog = Catalog.load(settings.vectors, model.model, cache_shape(model))
    for name in catalog.foreign:
        made_for = catalog.get(name).metadata.model
        logger.warning_once("Vectors %r were made for %s, not %s.", name, made_for, model.model)
    if settings.default and not catalog.get(catalog.default).metadata.recommended:
        raise PTIError("--pti-default needs default vectors that recommend strengths.")
    return catalog


def check_plugin() -> None:
    """vLLM would start without the plugin, and then ignore `pti` in every request."""
    if PLUGIN not in (envs.VLLM_PLUGINS or []):
        raise PTIError(
            f"The `{PLUGIN}` endpoint plugin is not enabled: set VLLM_PLUGINS={PLUGIN}. "
            "For vllm.LLM, use vllm_pti.offline.engine_args()."
        )
    try:
        entry_points(group=ENDPOINT_PLUGINS_GROUP)[PLUGIN].load()()
    except Exception as error:
        raise PTIError(f"The `{PLUGIN}` endpoint plugin failed to load: {error!r}") from error


def check_engine(config: VllmConfig) -> None:
    """Refuses an engine on which steering would be absent or wrong."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    for owner, name in ((config.scheduler_config, "scheduler_cls"), (parallel, "worker_cls")):
        if getattr(owner, name) != HOOKS[name]:
            raise PTIError(f"Steering needs --{name.replace('_', '-')} {HOOKS[name]}.")
    executor = parallel.distributed_executor_backend
    unsupported = {
        "KV connectors (--kv-transfer-config, --kv-offloading-size)": config.kv_transfer_config,
        "speculative decoding (--speculative-config)": config.speculative_config,
        "--no-enable-chunked-prefill": not config.scheduler_config.enable_chunked_prefill,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in CACHE_DTYPES,
        # Such an executor may call the model runner itself, and so skip the worker's edit.
        f"--distributed-executor-backend {executor}": executor not in EXECUTORS,
        "VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0": executor == "ray"
        and not getattr(envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True),
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "models with latent attention (MLA)": model.use_mla,
        "models with Mamba or linear attention layers": model.is_hybrid or model.is_attention_free,
        "encoder-decoder or diffusion models": model.is_encoder_decoder or model.is_diffusion,
        "the Rust front end (VLLM_USE_RUST_FRONTEND)": envs.VLLM_USE_RUST_FRONTEND,
    }
    if found := [name for name, present in unsupported.items() if present]:
        raise PTIError(f"vllm-pti does not work with {', or '.join(found)}.")


def start(config: VllmConfig) -> Catalog:
    """Every process of a steering engine begins here."""
    check_version()
    check_engine(config)
    return load_catalog(read_settings(config.additional_config), config.model_config)


def check_front_end(config: VllmConfig) -> None:
    if not read_settings(config.additional_config).offline:
        check_plugin()
