"""What is read and checked when an engine starts."""

from importlib.metadata import entry_points, version
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.plugins import ENDPOINT_PLUGINS_GROUP

from vllm_pti.catalog import Catalog
from vllm_pti.errors import PTIError, parse
from vllm_pti.settings import HOOKS, PLUGIN, Settings

VLLM_RELEASE = "0.32."

logger = init_logger(f"vllm.{__name__}")


def read_settings(additional_config: Any) -> Settings:
    return parse(Settings, additional_config.get(PLUGIN, {}), f"additional_config.{PLUGIN}")


def load_catalog(settings: Settings, model: ModelConfig) -> Catalog:
    if not model.is_multimodal_model:
        raise PTIError(f"{model.model} takes no images, so there is nothing to steer.")
    shape = (
        model.get_total_num_hidden_layers(),
        model.get_total_num_kv_heads(),
        model.get_head_size(),
    )
    catalog = Catalog.load(settings.vectors, model.model, shape)
    for name in catalog.foreign:
        made_for = catalog.get(name).metadata.model
        logger.warning_once("Vectors %r were made for %s, not %s.", name, made_for, model.model)
    if settings.default and not catalog.get(catalog.default).metadata.recommended:
        raise PTIError("--pti-default needs default vectors that recommend strengths.")
    return catalog


def check_version() -> None:
    if not version("vllm").startswith(VLLM_RELEASE):
        raise PTIError(f"vllm-pti needs vLLM {VLLM_RELEASE}x, and this is {version('vllm')}.")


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
    unsupported = {
        "KV connectors (--kv-transfer-config, --kv-offloading-size)": config.kv_transfer_config,
        "speculative decoding (--speculative-config)": config.speculative_config,
        "--no-enable-chunked-prefill": not config.scheduler_config.enable_chunked_prefill,
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype
        not in ("auto", "float16", "bfloat16"),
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
    settings = read_settings(config.additional_config)
    if not settings.offline:
        check_plugin()
    return load_catalog(settings, config.model_config)
