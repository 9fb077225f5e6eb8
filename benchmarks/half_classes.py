"""Splits a COCO folder's classes in two, to fit on one half and measure on the other.

    python benchmarks/half_classes.py DIR OUTPUT

It writes the folders OUTPUT/even and OUTPUT/odd, by each class's place in the list of categories.
They link to DIR's images and captions.
"""

import json
from pathlib import Path

import click


@click.command(help=__doc__)
@click.argument("source", type=Path)
@click.argument("output", type=Path)
def main(source: Path, output: Path) -> None:
    content = json.loads((source / "instances.json").read_bytes())
    for start, name in enumerate(["even", "odd"]):
        categories = sorted(content["categories"], key=lambda category: category["id"])[start::2]
        ids = {category["id"] for category in categories}
        annotations = [row for row in content["annotations"] if row["category_id"] in ids]
        half = content | {"categories": categories, "annotations": annotations}
        (output / name).mkdir(parents=True)
        (output / name / "instances.json").write_text(json.dumps(half))
        for shared in ("images", "captions.json"):
            (output / name / shared).symlink_to((source / shared).resolve())


if __name__ == "__main__":
    main()
