"""Runs one HTTP request's checks and repairs on the engine."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from vllm import CompletionOutput, RequestOutput, SamplingParams
from vllm.logger import init_logger
from vllm.utils import random_uuid

from vllm_pti.repair.mitigate import mitigate
from vllm_pti.sadt.detect import detect, or_unchecked
from vllm_pti.sadt.options import Check, Repair
from vllm_pti.sadt.report import Report
from vllm_pti.sadt.scene import TOKENIZATION, Call, Result, Scene, Steps, advance

from .client import SteeringClient
from .metrics import count_check, count_repair

logger = init_logger("vllm.vllm_pti.server")


@dataclass
class Inquiry:
    """In a chat, a check or a repair that fails says so, and the client keeps its answer."""

    client: SteeringClient
    scene: Scene
    check: Check
    inherited: dict[str, Any]  # The outer request's adapter, priority and engine.
    repairs: dict[int, Report] = field(default_factory=dict)  # By choice.
    work: Counter[str] = field(default_factory=Counter)  # Tokens that are not in the response.

    async def of_text(self, text: str) -> Report:
        return count_check(await self._run(detect(self.scene, text, None, self.check)))

    async def of_answer(self, index: int, text: str | None, tokens: list[int]) -> Report:
        if index in self.repairs:
            return self.repairs[index]
        steps = detect(self.scene, text or "", tokens, self.check)
        try:
            report = await self._run(or_unchecked(steps, self.check))
        except Exception:
            report = self._failure()
        return count_check(report)

    async def repaired(self, outputs: Any, params: SamplingParams) -> AsyncIterator[RequestOutput]:
        """One whole output, so that a stream sends nothing that a repair would withdraw."""
        async with aclosing(outputs):
            whole = await anext(outputs)
            async for output in outputs:
                whole.add(output, aggregate=True)
        if all(choice.finish_reason not in ("error", "abort") for choice in whole.outputs):
            whole.outputs = await asyncio.gather(*(self._repair(c, params) for c in whole.outputs))
        yield whole

    def usage(self, stock: dict[str, Any]) -> dict[str, Any]:
        """With a repair's work in it."""
        if not isinstance(self.check, Repair):
            return stock
        added = {**self.work, "total_tokens": self.work.total()}
        return stock | {name: stock[name] + count for name, count in added.items()}

    async def _repair(self, choice: CompletionOutput, params: SamplingParams) -> CompletionOutput:
        assert isinstance(self.check, Repair)
        try:
            final, report = await self._run(mitigate(self.scene, choice, params, self.check))
        except Exception:
            final, report = choice, self._failure()
        self.repairs[choice.index] = report
        count_repair(report)
        self.work["completion_tokens"] += len(choice.token_ids) - len(final.token_ids)
        return final

    def _failure(self) -> Report:
        logger.exception("An answer could not be checked.")
        return Report.unchecked(self.check.method, RuntimeError("see the server's log"))

    async def _run[T](self, steps: Steps[T]) -> T:
        """Cancelling this aborts the engine's requests."""
        results = None
        while isinstance(calls := await asyncio.to_thread(advance, steps, results), list):
            tasks = [asyncio.create_task(self._call(call)) for call in calls]
            try:
                results = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
        return calls

    async def _generate(self, call: Call) -> RequestOutput:
        renderer = self.scene.served.renderer
        params = renderer.default_cmpl_tok_params.with_kwargs(**TOKENIZATION)
        (prompt,) = await renderer.render_cmpl_async([call.prompt], params)
        name = f"sadt-{random_uuid()}"
        outputs = self.client.generate_as_given(prompt, call.params, name, **self.inherited)
        return [output async for output in outputs][-1]

    async def _call(self, call: Call) -> Result:
        output = await self._generate(call)
        if output.outputs[0].finish_reason == "error" and not output.outputs[0].stop_reason:
            # So ends a request whose image the engine has dropped. vLLM then sends it again.
            output = await self._generate(call)
        self.work["prompt_tokens"] += len(output.prompt_token_ids or ())
        self.work["completion_tokens"] += len(output.outputs[0].token_ids)
        if not call.probe_id:
            return Result(output)
        return Result.of_probe(output, await self.client.readings(call.probe_id))
