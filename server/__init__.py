"""The front end: an endpoint plugin for vLLM's OpenAI-compatible server."""
