"""The `vllm_pti_*` series. Each is a counter, so several API processes add up."""

import asyncio
from collections.abc import Iterable
from typing import Any, get_args

from prometheus_client import Counter

from vllm_pti.sadt.options import Method
from vllm_pti.sadt.report import Report

POLL_SECONDS = 5
OUTCOMES = ("clean", "repaired", "partial", "unchecked")


def counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, namespace="vllm_pti")


STEERED = counter("steered_requests", "HTTP requests that were steered.", "vectors")
CHECKED = counter("objects_checked", "Distinct objects in checked texts.", "method")
FLAGGED = counter("objects_flagged", "Those of them that were flagged.", "method")
UNCHECKED = counter("unchecked_texts", "Texts that could not be checked whole.", "method")
REPAIRS = counter("repairs", "Answers for which a repair was asked.", "outcome")
# By the worker's name for each, with what turns its figure into the series' unit.
OF_WORKER = {
    "edits": (counter("edits", "Cache edits. A preempted request has several."), 1),
    "edit_ns": (counter("edit_seconds", "The worker's time in copies and edits."), 1e-9),
    "blocks_copied": (counter("blocks_copied", "Shared blocks copied for an edit."), 1),
    "blocks_in_place": (counter("blocks_in_place", "Blocks edited with no copy."), 1),
}


def declare(vectors: Iterable[str]) -> None:
    """A series that began at 1 would hide its first event from `rate`."""
    by_method = dict.fromkeys((CHECKED, FLAGGED, UNCHECKED), get_args(Method))
    for series, values in {STEERED: vectors, REPAIRS: OUTCOMES, **by_method}.items():
        for value in values:
            series.labels(value)


def count_check(report: Report) -> Report:
    """A repaired answer counts as the model first wrote it."""
    verdicts = {found.name: found.hallucinated for found in (report.original or report).objects}
    CHECKED.labels(report.method).inc(len(verdicts))
    FLAGGED.labels(report.method).inc(sum(verdicts.values()))
    UNCHECKED.labels(report.method).inc(not report.checked)
    return report


def count_repair(report: Report) -> None:
    outcome = "partial" if report.doubted else "repaired" if report.original else "clean"
    REPAIRS.labels(outcome if count_check(report).checked else "unchecked").inc()


class WorkerCounts:
    """Asks for what the workers have counted since any process last asked.

    It does so only around steered requests, and never for a scrape, which must not wait for
    an engine's step.
    """

    def __init__(self, client: Any) -> None:
        self.client, self.is_due = client, False
        self.task: asyncio.Task[None] | None = None

    def expect(self) -> None:
        self.is_due = True
        if not self.task or self.task.done():
            self.task = asyncio.create_task(self.poll())

    async def poll(self) -> None:
        while self.is_due and not self.client.errored:
            self.is_due = False
            await asyncio.sleep(POLL_SECONDS)
            self.is_due |= self.client.output_processor.has_unfinished_requests()
            # An engine's ranks all edit the same blocks.
            for first, *_ in await self.client.ask_workers("pti_new_counts"):
                for name, (series, unit) in OF_WORKER.items():
                    series.inc(first.get(name, 0) * unit)
