"""The hooks inside vLLM's engine. Only this package touches vLLM's private names."""
