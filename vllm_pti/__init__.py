"""Steers vision-language models served by vLLM away from objects that are not in the picture."""
