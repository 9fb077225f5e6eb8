"""Has a second model rate MMHal-Bench's answers."""

import sys
from typing import Any

from tqdm import tqdm

from vllm_pti.errors import PTIError
from vllm_pti.evaluation.benchmark import Answer, Question
from vllm_pti.evaluation.endpoint import Endpoint
from vllm_pti.evaluation.journal import digest
from vllm_pti.evaluation.mmhal import MMHal, rating
from vllm_pti.evaluation.runner import Answers, Runner


def add_judgements(
    runner: Runner, benchmark: MMHal, answers: Answers, model: str, judge: Endpoint | None
) -> Answers:
    """A judgement that fails is left out, and asked for again by the next run."""

    def body(question: Question, answer: Answer) -> dict[str, Any]:
        prompt = benchmark.judge_prompt(question, answer)
        return {"model": model, "messages": [{"role": "user", "content": prompt}]}

    def judgement(question: Question, answer: Answer) -> str | None:
        reply = runner.journal.replies.get(digest(body(question, answer)))
        return reply.text if reply else None

    def send(endpoint: Endpoint, question: Question, answer: Answer) -> None:
        try:
            reply = endpoint.chat(body(question, answer))
        except PTIError as error:
            return tqdm.write(f"A judgement failed: {error}", sys.stderr)
        runner.journal.add(digest(body(question, answer)), "judge", question, reply)

    rows = {name: list(zip(benchmark.questions, answers[name], strict=True)) for name in answers}
    work = {digest(body(*row)): row for setting in rows.values() for row in setting}
    if judge:
        due = [(judge, *row) for row in work.values() if rating(judgement(*row)) is None]
        runner.run(send, due, "Judgements")
    return {
        name: [answer._replace(judgement=judgement(question, answer)) for question, answer in pairs]
        for name, pairs in rows.items()
    }
