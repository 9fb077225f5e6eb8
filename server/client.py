"""The renderer and the engine client that every route shares, so that none can go round them."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from itertools import chain
from typing import Any, cast

from vllm import SamplingParams
from vllm.renderers import BaseRenderer, ChatParams
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_pti.engine.limits import check_limits
from vllm_pti.engine.names import require, uses_v2
from vllm_pti.errors import PTIError
from vllm_pti.order import KEY
from vllm_pti.sadt.probe import COLLECT, PROBE_KEY

from .identity import Identities
from .media import current_intake
from .metrics import WorkerCounts
from .ticket import bad_request, current_ticket


class NotingRenderer(BaseRenderer):
    """Tells the request's ticket of each chat's prompt."""

    identities: Identities

    async def process_for_engine_async(self, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        named: Any = self.identities.by_content(prompt)
        rendered: Any = await super().process_for_engine_async(named, *args, **kwargs)
        if intake := current_intake.get(None):
            intake.unsent |= hashes_in(rendered)
        return rendered

    async def render_chat_async(
        self, conversations: Any, chat_params: ChatParams, *args: Any, **kwargs: Any
    ) -> Any:
        rendered: Any = await super().render_chat_async(conversations, chat_params, *args, **kwargs)
        if (ticket := current_ticket.get()) and ticket.steerable:
            try:
                for messages, prompt in zip(conversations, rendered[1], strict=True):
                    ticket.note(prompt, await self.opening(messages, chat_params, *args, **kwargs))
            except PTIError as error:
                raise bad_request(error) from None
        return rendered

    async def opening(
        self, messages: Any, params: ChatParams, tok_params: Any = None, **kwargs: Any
    ) -> list[int] | None:
        """The prompt that would have begun the answer that is being continued."""
        continues = params.chat_template_kwargs.get("continue_final_message")
        if not (continues and len(messages) > 1 and messages[-1].get("role") == "assistant"):
            return None
        if tok_params and tok_params.truncate_prompt_tokens is not None:
            raise PTIError("pti: a continued answer cannot be steered in a truncated prompt", "pti")
        opens = {"continue_final_message": False, "add_generation_prompt": True}
        params = replace(params, chat_template_kwargs=params.chat_template_kwargs | opens)
        # The engine never sees this prompt, so their shared cache must not hear of its images.
        kwargs["skip_mm_cache"] = True
        _, (prompt,) = await super().render_chat_async(
            [messages[:-1]], params, tok_params, **kwargs
        )
        return prompt["prompt_token_ids"]


class SteeringClient(AsyncLLM):
    is_v2: bool
    worker_counts: WorkerCounts

    @classmethod
    def adopt(cls, client: Any) -> SteeringClient:
        """The server builds both with no way to choose their classes."""
        require("engine client", client)
        for mixin, instance in ((cls, client), (NotingRenderer, client.renderer)):
            stock = type(instance)
            instance.__class__ = type(stock.__name__, (mixin, stock), {})
        client.is_v2 = uses_v2(client.vllm_config)
        client.worker_counts = WorkerCounts(client)
        algorithm = client.model_config.get_multimodal_config().mm_hasher_algorithm
        client.renderer.identities = Identities(algorithm)
        return cast(SteeringClient, client)

    def generate(self, prompt: Any, sampling_params: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            # The token-in route takes raw sampling parameters from its client.
            for key in {KEY, PROBE_KEY}.intersection(sampling_params.extra_args or ()):
                raise PTIError(f"extra_args.{key}: reserved", f"extra_args.{key}")
            if self.is_v2:
                check_limits(self.with_bad_words(sampling_params))
            if ticket := current_ticket.get():
                sampling_params = ticket.apply(prompt, sampling_params)
        except PTIError as error:
            raise bad_request(error) from None
        return self.generate_as_given(prompt, sampling_params, *args, **kwargs)

    def with_bad_words(self, params: SamplingParams) -> SamplingParams:
        """vLLM tokenises them only later."""
        if params.bad_words:
            (params := copy(params)).update_from_tokenizer(self.renderer.get_tokenizer())
        return params

    def generate_as_given(self, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        """For a check's own calls too, which carry their orders and probes."""
        if KEY in (params.extra_args or ()):
            self.worker_counts.expect()
        return super().generate(prompt, params, *args, **kwargs)

    async def add_request(self, request_id: str, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = await super().add_request(request_id, prompt, *args, **kwargs)
        if (intake := current_intake.get(None)) and isinstance(prompt, dict):
            intake.unsent -= hashes_in(prompt)
        return outputs

    def forget_media(self, hashes: Iterable[str]) -> None:
        """vLLM notes media as sent when it renders them, and would not send these again."""
        if (cache := self.renderer.mm_processor_cache) is not None:
            for mm_hash in hashes:
                cache.invalidate(mm_hash)

    async def ask_workers(self, method: str, *args: Any) -> list[list[Any]]:
        """By engine and rank. `collective_rpc` hears only the first engine."""
        core: Any = self.engine_core
        return await core.call_utility_all_async("collective_rpc", method, None, args)

    async def readings(self, probe_id: str) -> Iterable[bytes | None]:
        return chain(*await self.ask_workers(COLLECT, probe_id))


def hashes_in(prompt: dict[str, Any]) -> set[str]:
    return set(chain(*prompt.get("mm_hashes", {}).values()))
