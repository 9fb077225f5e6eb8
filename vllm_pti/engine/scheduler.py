"""Stops a steered prefill one token short, and sends the edit with the step that follows."""

from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.request import Request

from vllm_pti.engine.edits import Edit, Plan
from vllm_pti.engine.kv_cache_manager import PTIKVCacheManager
from vllm_pti.engine.limits import check_limits
from vllm_pti.engine.names import require, uses_v2
from vllm_pti.engine.startup import check_front_end, start
from vllm_pti.engine.surveys import Chunk, Survey, image_ranges
from vllm_pti.errors import PTIError, parse
from vllm_pti.order import KEY, Order, image_spans
from vllm_pti.sadt.probe import PROBE_KEY, Probe

logger = init_logger(f"vllm.{__name__}")


class PTIScheduler(Scheduler):
    """The only trigger is "this step starts at N-1", so a preempted request is edited anew."""

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> PTIScheduler:
        # --scheduler-cls replaces vLLM's own choice between its two schedulers.
        is_async = vllm_config.scheduler_config.async_scheduling
        return super().__new__(AsyncPTIScheduler if is_async else cls)

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.catalog = start(vllm_config)
        check_front_end(vllm_config)
        require("scheduler class", Scheduler)
        super().__init__(vllm_config, *args, **kwargs)
        require("scheduler", self)
        self.is_v2 = uses_v2(vllm_config)
        self.manager = PTIKVCacheManager.adopt(self.kv_cache_manager)
        self.refusals: dict[str, str] = {}
        self.surveys = self.manager.surveys

    def add_request(self, request: Request) -> None:
        extra_args = (request.sampling_params and request.sampling_params.extra_args) or {}
        try:
            if self.is_v2 and request.sampling_params:
                check_limits(request.sampling_params)
            if KEY in extra_args:
                self._plan(request, parse(Order, extra_args[KEY], KEY))
            if PROBE_KEY in extra_args:
                probe = parse(Probe, extra_args[PROBE_KEY], PROBE_KEY)
                self.surveys[request.request_id] = Survey.of(probe, request, self.vllm_config)
        except PTIError as error:
            # An exception here would end the engine. vLLM fails the requests in this set.
            logger.error("Request %s is refused. %s", request.request_id, error)
            self.refusals[request.request_id] = str(error)
            self.encoder_cache_mismatch_reqs.add(request.request_id)
        super().add_request(request)

    def _plan(self, request: Request, order: Order) -> None:
        if request.resumable:
            raise PTIError("pti: streaming input cannot be steered")
        self.catalog.get(order.vectors)
        images = image_ranges(request)
        if not images:
            logger.warning("Request %s has no image, and is not steered.", request.request_id)
            return
        self.manager.plans[request.request_id] = Plan(
            vectors=list(self.catalog.files).index(order.vectors),
            strengths=order.strengths.values(),
            image_spans=image_spans(images),
            boundary=order.boundary(request.num_prompt_tokens, images),
            search=order.search,
        )

    def _reserve_prefill_lookahead(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int
    ) -> int:
        """vLLM's last word on the length of a chunk, for running and waiting requests alike."""
        if request.request_id in self.refusals:
            return 0
        plan = self.manager.plans.get(request.request_id)
        if plan and num_computed_tokens < plan.boundary:
            num_new_tokens = min(num_new_tokens, plan.boundary - num_computed_tokens)
        return num_new_tokens  # vLLM's own rules here serve only what start-up refuses.

    _clip_prefill_chunk_end = _reserve_prefill_lookahead  # Its name in vLLM 0.36.

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        if self.manager.edits:
            # Priority scheduling can preempt a request that it has just scheduled.
            scheduled = output.num_scheduled_tokens
            edits = [edit for edit in self.manager.take_edits() if edit.request_id in scheduled]
            output.pti_edits = edits  # type: ignore[attr-defined]
            if not self.is_v2:
                self._resend_block_tables(output, edits)
        if self.surveys:
            output.pti_chunks = list(self._surveyed_chunks(output))  # type: ignore[attr-defined]
        return output

    def _surveyed_chunks(self, output: SchedulerOutput) -> Iterator[Chunk]:
        for request_id in self.surveys.keys() & output.num_scheduled_tokens.keys():
            survey, stop = self.surveys[request_id], self.requests[request_id].num_computed_tokens
            start = stop - output.num_scheduled_tokens[request_id]
            if survey.first < stop and start < survey.length:
                yield Chunk(request_id, survey, start, stop, self.manager.get_block_ids(request_id))

    def _resend_block_tables(self, output: SchedulerOutput, edits: list[Edit]) -> None:
        """Runner V1 replaces a block table only for a request that resumes."""
        cached = output.scheduled_cached_reqs
        indices = {request_id: index for index, request_id in enumerate(cached.req_ids)}
        for request_id in (edit.request_id for edit in edits):
            cached.resumed_req_ids.add(request_id)
            cached.new_block_ids[indices[request_id]] = self.manager.get_block_ids(request_id)
            cached.all_token_ids[request_id] = self.requests[request_id].all_token_ids.copy()

    def update_from_output(self, *args: Any, **kwargs: Any) -> dict[int, EngineCoreOutputs]:
        refusals, self.refusals = self.refusals, {}
        outputs = super().update_from_output(*args, **kwargs)
        if refusals:
            for output in (output for batch in outputs.values() for output in batch.outputs):
                output.stop_reason = refusals.get(output.request_id, output.stop_reason)
        return outputs

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.manager.finish(request)
        self.surveys.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)


class AsyncPTIScheduler(PTIScheduler, AsyncScheduler):
    pass
