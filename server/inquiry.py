"""Runs one HTTP request's checks on the engine."""

import asyncio
from dataclasses import dataclass
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.logger import init_logger
from vllm.utils import random_uuid

from vllm_pti.sadt.detect import detect, or_unchecked
from vllm_pti.sadt.options import Check
from vllm_pti.sadt.probe import COLLECT
from vllm_pti.sadt.report import Report
from vllm_pti.sadt.scene import TOKENIZATION, Call, Result, Scene, Steps, advance

from .ticket import forget_media

logger = init_logger("vllm.vllm_pti.server")


@dataclass
class Inquiry:
    client: EngineClient
    scene: Scene
    check: Check
    inherited: dict[str, Any]  # The outer request's adapter and priority.

    async def of_text(self, text: str) -> Report:
        return await self._run(detect(self.scene, text, None, self.check))

    async def of_answer(self, text: str | None, tokens: list[int]) -> Report:
        """A check that fails says so, and does not cost the client its answer."""
        steps = detect(self.scene, text or "", tokens, self.check)
        try:
            return await self._run(or_unchecked(steps, self.check))
        except Exception:
            logger.exception("An answer could not be checked.")
            return Report.unchecked(self.check.method, RuntimeError("see the server's log"))

    async def _run(self, steps: Steps[Report]) -> Report:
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

    async def _call(self, call: Call) -> Result:
        client, renderer = self.client, self.scene.served.renderer
        params = renderer.default_cmpl_tok_params.with_kwargs(**TOKENIZATION)
        (prompt,) = await renderer.render_cmpl_async([call.prompt], params)
        outputs = client.generate(prompt, call.params, f"sadt-{random_uuid()}", **self.inherited)
        try:
            *_, output = [output async for output in outputs]
        except Exception:
            forget_media(client, prompt)
            raise
        if not call.probe_id:
            return Result(output, None)
        (reading,) = await client.collective_rpc(COLLECT, args=(call.probe_id,))
        return Result(output, reading)
