"""How an engine is told to steer: two classes, and a `pti` key in vLLM's `additional_config`."""

from pydantic import BaseModel, ConfigDict, PositiveInt

PLUGIN = "pti"  # The entry point's name, and the key in `additional_config`.
HOOKS = {
    "scheduler_cls": "vllm_pti.engine.scheduler.PTIScheduler",
    "worker_cls": "vllm_pti.engine.worker.PTIWorker",
}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    vectors: list[str] = []  # Each is [NAME=]FILE.
    default: bool = False  # Steer a request that has no `pti` field.
    offline: bool = False  # No server stands in front of this engine.
    max_request_mb: PositiveInt = 128  # For a body, and again for what it downloads.

    @property
    def max_request_bytes(self) -> int:
        return self.max_request_mb * 2**20
