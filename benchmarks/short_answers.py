"""Whether steering harms short factual answers, or JSON.

    python benchmarks/short_answers.py facts|json --coco DIR -o FOLDER [options of vllm-pti eval]

`facts` asks for counts and kinds that COCO's annotations settle. `json` asks for a list of objects,
and scores it as JSON and by CHAIR.
"""

import json
import re
from collections import Counter
from contextlib import suppress

import click

from vllm_pti.cli.evaluate import run, run_options
from vllm_pti.cli.options import coco_option, load_labelled
from vllm_pti.evaluation.benchmark import Benchmark, Question, percent
from vllm_pti.evaluation.chair import Chair
from vllm_pti.words import plurals

NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
KINDS = {
    "animal": "bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe",
    "vehicle": "bicycle,car,motorcycle,airplane,bus,train,truck,boat",
    "food": "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake",
}
JSON_PROMPT = 'Name the objects in this image. Reply only with JSON, as {"objects": ["..."]}.'


class Facts(Benchmark):
    name = "facts"
    max_tokens = 24

    def __init__(self, samples, words):
        self.words, self.questions = words, []
        for sample in samples:
            for name, count in Counter(name for name, _ in sample.annotations).items():
                if count <= 4:
                    text = f"How many {plurals(name)[-1]} are in the image? Answer with a number."
                    self.questions.append(Question(sample.path, text, count, "count"))
            for kind, names in KINDS.items():
                if truth := sample.categories & set(names.split(",")):
                    text = f"What {kind} is in the image? Answer briefly."
                    self.questions.append(Question(sample.path, text, truth, "kind"))

    def count(self, question, answer):
        if question.group == "kind":
            right = any(found.category in question.truth for found in self.words.find(answer.text))
        else:
            number = re.search(rf"\b(\d+|{'|'.join(NUMBERS)})\b", answer.text.lower())
            right = bool(number) and number[0] in (str(question.truth), NUMBERS[question.truth])
        return Counter({question.group: 1, f"{question.group} right": int(right)})

    def metrics(self, totals):
        return {
            f"accuracy, {group}": percent(totals[f"{group} right"], totals[group], 1)
            for group in self.groups
        }


class Json(Chair):
    name = "json"
    max_tokens = 128

    def count(self, question, answer):
        counts = super().count(question, answer)
        with suppress(ValueError):
            json.loads(answer.text)
            counts["valid"] = 1
        return counts

    def metrics(self, totals):
        valid = percent(totals["valid"], totals["answers"], 1)
        return {"valid JSON": valid} | super().metrics(totals)


@click.command(help=__doc__)
@click.argument("task", type=click.Choice(["facts", "json"]))
@coco_option(required=True)
@run_options
def main(task, coco, **options):
    dataset, words = load_labelled(coco, None)
    samples = dataset.samples
    run(
        Facts(samples, words) if task == "facts" else Json(samples, words, [JSON_PROMPT]), **options
    )


if __name__ == "__main__":
    main()
