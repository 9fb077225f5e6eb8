"""`vllm-pti eval`: hallucination benchmarks against any OpenAI-compatible server."""
