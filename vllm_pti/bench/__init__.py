"""`vllm-pti bench`: this server against stock vLLM, on one model and one machine."""
