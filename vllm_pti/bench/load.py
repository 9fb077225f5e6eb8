"""Runs one workload on one server, with the client of `vllm bench serve`."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from aiohttp import ClientSession, ClientTimeout, TCPConnector
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    RequestFuncOutput,
    async_request_openai_chat_completions,
)

from vllm_pti.bench.chats import Chat
from vllm_pti.bench.workloads import Workload
from vllm_pti.errors import PTIError

MODEL = "bench"  # The served name.
POLL_SECONDS = 0.5
GAUGES = ("vllm:prefix_cache_", "vllm:kv_cache_usage_perc", "vllm:num_preemptions")


class Sample(BaseModel):
    """Times are in milliseconds. A figure is None where there was nothing to measure."""

    tokens_per_second: float
    ttft_median: float
    ttft_p99: float
    itl_median: float | None
    itl_p99: float | None
    prefix_hit_rate: float | None
    peak_kv_use: float | None
    preemptions: int
    prompt_tokens: int
    edit_share: float  # Of the run's time, and so of an average step's.


@dataclass
class Load:
    url: str
    is_stock: bool
    session: ClientSession

    async def answer(self, chat: Chat, tokens: int) -> RequestFuncOutput:
        url, messages = f"{self.url}/v1/chat/completions", chat.messages
        request = RequestFuncInput(
            "", url, 0, tokens, MODEL, extra_body=chat.fields, chat_messages=messages
        )
        request.ignore_eos = True
        output = await async_request_openai_chat_completions(request, self.session)
        if not (output.success and output.output_tokens):
            raise PTIError(f"A request failed: {output.error or 'see the log'}")
        return output

    async def client(self, chats: Sequence[Chat], workload: Workload) -> list[RequestFuncOutput]:
        outputs = []
        for messages, fields in chats:
            for _ in range(workload.turns):
                outputs.append(await self.answer(Chat(messages, fields), workload.tokens))
                reply = {"role": "assistant", "content": outputs[-1].generated_text.strip()}
                messages = [*messages, reply, {"role": "user", "content": "Say more."}]
        return outputs

    async def metrics(self) -> Counter[str]:
        async with self.session.get(f"{self.url}/metrics") as response:
            lines = [
                line for line in (await response.text()).split("\n") if line.startswith(GAUGES)
            ]
        totals = Counter[str]()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                totals.update({sample.name.removeprefix("vllm:"): sample.value})
        return totals

    async def counters(self) -> Counter[str]:
        totals = await self.metrics()
        if not self.is_stock:
            call = {"method": "pti_counts"}
            async with self.session.post(f"{self.url}/collective_rpc", json=call) as response:
                totals.update((await response.json())["results"][0])
        return totals

    async def run(self, workload: Workload, chats: Sequence[Chat]) -> Sample:
        first, *chats = chats
        if workload.cached or workload.sadt:  # A server's first check loads the word finder.
            await self.answer(first, 8)
        before, peak, clients = await self.counters(), 0.0, workload.clients
        started = time.perf_counter()
        work = asyncio.gather(*(self.client(chats[n::clients], workload) for n in range(clients)))
        while (await asyncio.wait([work], timeout=POLL_SECONDS))[1]:
            peak = max(peak, (await self.metrics())["kv_cache_usage_perc"])
        outputs = [output for client in work.result() for output in client]
        seconds = max(output.start_time + output.latency for output in outputs) - started
        added = await self.counters() - before
        if workload.steered and not self.is_stock and not added["edits"]:
            raise PTIError("No request was steered.")

        ttft = 1000 * np.percentile([output.ttft for output in outputs], [50, 99])
        # The first gap is between the role and the first token. Beams come all at once.
        gaps = [] if workload.fields else [gap for output in outputs for gap in output.itl[1:]]
        itl = 1000 * np.percentile(gaps, [50, 99]) if gaps else [None, None]
        queries = added["prefix_cache_queries_total"]
        return Sample(
            tokens_per_second=len(outputs) * workload.tokens / seconds,
            ttft_median=ttft[0],
            ttft_p99=ttft[1],
            itl_median=itl[0],
            itl_p99=itl[1],
            prefix_hit_rate=added["prefix_cache_hits_total"] / queries if queries else None,
            peak_kv_use=peak or None,
            preemptions=added["num_preemptions_total"],
            prompt_tokens=outputs[0].prompt_len,
            edit_share=added["edit_ns"] / 1e9 / seconds,
        )


async def measure(url: str, is_stock: bool, workload: Workload, chats: Sequence[Chat]) -> Sample:
    async with ClientSession(connector=TCPConnector(limit=0), timeout=ClientTimeout()) as session:
        return await Load(url, is_stock, session).run(workload, chats)
