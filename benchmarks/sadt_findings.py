"""The SADT paper's two findings: attention on real and false objects, and the causes of the false.

    python benchmarks/sadt_findings.py DETECTION REPAIR --coco DIR

DETECTION is the output of `vllm-pti eval detect` on DIR, and REPAIR that of
`vllm-pti eval chair --mitigate '{"strategy": "paper"}'`.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from vllm_pti.cli.options import FOLDER, coco_option, load_labelled
from vllm_pti.evaluation.detection import Detection
from vllm_pti.evaluation.journal import Entry
from vllm_pti.evaluation.ranking import auroc
from vllm_pti.files import read_json_lines
from vllm_pti.sadt.llcc import band
from vllm_pti.sadt.report import Found


@click.command(help=__doc__)
@click.argument("detection", type=FOLDER)
@click.argument("repair", type=FOLDER)
@coco_option(required=True)
def main(detection: Path, repair: Path, coco: Path) -> None:
    dataset, words = load_labelled(coco, None)
    truth = {sample.path.name: words.present(sample) for sample in dataset.samples}
    benchmark = Detection([], words, [])

    def objects(run: Path) -> Iterator[tuple[str, bool, Found]]:
        for entry in read_json_lines(Entry, run / "answers.jsonl"):
            if report := entry.sadt:
                text = report.original.text if report.original else entry.text
                report.objects = (report.original or report).objects
                for category, found in benchmark.first_mentions(text, report):
                    yield entry.setting, category not in truth[Path(entry.image).name], found

    plain = [(no, f.signals) for name, no, f in objects(detection) if name == "plain" and f.signals]
    false = np.array([no for no, _ in plain])
    positions = np.array([signals.position for _, signals in plain])
    attention = np.array([[*signals.image_attention.values()] for _, signals in plain])
    shares = attention[:, band(attention.shape[1])].mean(1)
    # Attention falls along an answer, and false objects come late.
    for title, some in (("All", positions >= 0), ("After 64 tokens", positions >= 64)):
        real, invented = shares[some & ~false], shares[some & false]
        gap = auroc(-shares[some], false[some], np.ones((1, some.sum()))).item()
        print(
            f"{title}: {len(real)} real objects put {real.mean():.1%} of their attention on the "
            f"image, and {len(invented)} false ones {invented.mean():.1%} (AUROC {gap:.2f})"
        )
    causes = Counter((name, f.cause) for name, no, f in objects(repair) if no and f.cause)
    for (name, cause), count in sorted(causes.items()):
        print(f"{name}: {count} flagged false objects are {cause}")


if __name__ == "__main__":
    main()
