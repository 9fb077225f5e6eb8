"""`vllm-pti check`: proves steering on one model, with one set of flags, on this machine."""
