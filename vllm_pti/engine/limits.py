"""Model runner V2 has room for only so many tokens a request, and past that it ends the engine."""

from vllm import SamplingParams, envs

from vllm_pti.errors import PTIError

MAX_BIASES = 1024
MAX_STOP_TOKENS = 128


def check_limits(params: SamplingParams) -> None:
    bad_words = sum(map(len, params.bad_words_token_ids or ()))
    stops = len(params.all_stop_token_ids) if params.min_tokens else 0
    for field, count, limit in (
        ("logit_bias", len(params.logit_bias or ()), MAX_BIASES),
        ("allowed_token_ids", len(params.allowed_token_ids or ()), MAX_BIASES),
        ("stop_token_ids", stops, MAX_STOP_TOKENS),
        ("bad_words", bad_words, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
    ):
        if count > limit:
            raise PTIError(f"{field}: {count} tokens, but this engine takes {limit}", field)
