"""`vllm-pti calibrate`: directions fitted to a model, and checked on images held back."""
