"""The worker that vLLM would have chosen for this machine."""

from typing import TYPE_CHECKING

from vllm.platforms import current_platform

from vllm_pti.errors import PTIError

if TYPE_CHECKING or current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    raise PTIError(f"vllm-pti runs on GPUs and CPUs, not on {current_platform.device_type}.")

__all__ = ["Worker"]
