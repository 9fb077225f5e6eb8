"""How many object words the open-vocabulary finder finds.

    python benchmarks/word_finder.py RUN --coco DIR --amber DATA

RUN is the output of `vllm-pti eval chair` on DIR, and DATA is AMBER's `data` folder.
"""

import json
from pathlib import Path

import click

from vllm_pti.cli.options import FOLDER, coco_option, load_labelled
from vllm_pti.evaluation.journal import Entry
from vllm_pti.files import read_json_lines
from vllm_pti.sadt.claims import find_claims
from vllm_pti.sadt.things import things


def show(title: str, found: list[bool]) -> None:
    print(f"{title}: {sum(found) / len(found):.1%} of {len(found)}")


@click.command(help=__doc__)
@click.argument("run", type=FOLDER)
@coco_option(required=True)
@click.option("--amber", type=FOLDER, required=True)
def main(run: Path, coco: Path, amber: Path) -> None:
    dataset, words = load_labelled(coco, None)
    truth = {sample.path.name: words.present(sample) for sample in dataset.samples}
    found = []
    for entry in read_json_lines(Entry, run / "answers.jsonl"):
        claims = find_claims(entry.text).found
        found += [
            any(claim.start < end and start < claim.end for claim in claims)
            for category, start, end in words.find(entry.text)
            if category in truth[Path(entry.image).name]
        ]
    show("CHAIR's true mentions", found)

    names = [
        name for name in json.loads((amber / "relation.json").read_bytes()) if not words.find(name)
    ]
    by_name = {
        name: bool(find_claims(f"There is a {name} in the picture.").found) for name in names
    }
    show("AMBER's other words", list(by_name.values()))
    show(
        "Those that are not among the examples",
        [by_name[n] for n in names if n not in things().examples],
    )


if __name__ == "__main__":
    main()
