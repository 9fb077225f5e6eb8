"""One data set, as CVAT, Label Studio and Roboflow each write it."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from vllm_pti.calibration.split import hold_back
from vllm_pti.cli import main
from vllm_pti.cli.options import load_labelled
from vllm_pti.coco import load_coco

SIZE = {"width": 30, "height": 20}
BOX, POLYGON = [10.0, 5.0, 10.0, 10.0], [[10.0, 5.0, 20.0, 5.0, 20.0, 15.0, 10.0, 15.0]]
MASK = np.zeros((20, 30), bool)
MASK[5:15, 10:20] = True


def write(root, name, files, images, categories, annotations):
    for path in (root / file for file in [name, *files]):
        path.parent.mkdir(parents=True, exist_ok=True)
    for file in files:
        Image.new("RGB", (30, 20)).save(root / file)
    content = {"images": images, "categories": categories, "annotations": annotations}
    (root / name).write_text(json.dumps(content))


def cvat(root):
    """A mask is a crowd region, with run lengths. File names keep their folders."""
    names = ["site 1/a.jpg", "site 2/a.jpg", "empty.jpg"]
    runs = {"counts": [205, *[10] * 19, 205], "size": [20, 30]}
    write(
        root,
        "annotations/instances_default.json",
        [f"images/default/{name}" for name in names],
        [
            {"id": n, "file_name": name, "date_captured": 0} | SIZE
            for n, name in enumerate(names, 1)
        ],
        [{"id": n, "name": name, "supercategory": ""} for n, name in [(1, "vest"), (2, "cone")]],
        [
            {"image_id": 1, "category_id": 1, "segmentation": POLYGON, "bbox": BOX, "iscrowd": 0},
            {"image_id": 2, "category_id": 1, "segmentation": runs, "bbox": BOX, "iscrowd": 1},
        ],
    )


def label_studio(root):
    """An image comes once for each annotator, and one with no annotation may have no size."""
    names = ["1f-a.jpg", "2e-b.jpg", "2e-b.jpg", "3d-empty.jpg"]
    sizes = [SIZE, SIZE, SIZE, {"width": None, "height": None}]
    write(
        root,
        "result.json",
        [f"images/{name}" for name in names],
        [{"id": n, "file_name": f"/data/upload/1/{names[n]}"} | sizes[n] for n in range(4)],
        [{"id": 0, "name": "vest"}, {"id": 1, "name": "cone"}],
        [
            {"image_id": 0, "category_id": 0, "segmentation": POLYGON, "bbox": BOX, "ignore": 0},
            {"image_id": 2, "category_id": 0, "segmentation": [], "bbox": BOX, "ignore": 0},
        ],
    )


def roboflow(root, names=("a_jpg.rf.1f.jpg", "b_jpg.rf.2e.jpg", "empty_jpg.rf.3d.jpg")):
    """The project is a category too, and the parent of the real ones."""
    categories = [("workers", "none"), ("vest", "workers"), ("cone", "workers")]
    write(
        root,
        "train/_annotations.coco.json",
        [f"train/{name}" for name in names],
        [{"id": n, "file_name": name} | SIZE for n, name in enumerate(names)],
        [{"id": n, "name": c[0], "supercategory": c[1]} for n, c in enumerate(categories)],
        [
            {"image_id": n, "category_id": 1, "segmentation": POLYGON * (n % 2), "bbox": BOX}
            for n in range(len(names) - 1)
        ],
    )


@pytest.mark.parametrize("export", [cvat, label_studio, roboflow])
def test_each_tools_export_reads_the_same(tmp_path, export, capsys):
    export(tmp_path)
    dataset = load_coco(tmp_path)
    assert dataset.categories == ["vest", "cone"]
    assert [sample.categories for sample in dataset.samples] == [{"vest"}, {"vest"}, set()]
    assert all(sample.image().size == (30, 20) for sample in dataset.samples)
    assert all(np.array_equal(sample.mask(), MASK) for sample in dataset.samples[:2])
    assert load_labelled(tmp_path, None)[0].samples == dataset.samples[:2]
    assert "no annotation: 1" in capsys.readouterr().err


def test_an_image_with_only_a_caption_is_scored_but_not_fitted_on(tmp_path):
    roboflow(tmp_path, [f"{n}.jpg" for n in range(8)])
    captions = {"annotations": [{"image_id": 7, "caption": "A cone."}]}
    (tmp_path / "train/captions.json").write_text(json.dumps(captions))
    assert len(load_labelled(tmp_path, None)[0].samples) == 8
    flags = ["--coco", str(tmp_path), "-o", str(tmp_path / "out")]
    errors = CliRunner().invoke(main, ["calibrate", "no/model", *flags]).stderr
    assert "no annotation: 1" in errors and "8 annotated images, and has 7" in errors


@pytest.mark.parametrize("seed", range(5))
def test_copies_of_a_photograph_are_held_back_together(tmp_path, seed):
    roboflow(tmp_path, [f"{n // 3}_jpg.rf.{n:x}.jpg" for n in range(37)])
    held, fitting = hold_back(load_labelled(tmp_path, None)[0].samples, seed)
    photos = [{sample.path.name.split("_")[0] for sample in part} for part in (held, fitting)]
    assert (len(held), len(fitting)) == (9, 27) and not photos[0] & photos[1]


@pytest.mark.parametrize(
    "content, cause", [(None, "is missing"), (b"\xff\xd8\xff", "cannot be read")]
)
def test_calibrate_names_a_bad_image_before_it_looks_for_the_model(tmp_path, content, cause):
    roboflow(tmp_path, [f"{n}.jpg" for n in range(10)])
    bad = tmp_path / "train/7.jpg"
    bad.write_bytes(content) if content else bad.unlink()
    flags = ["--coco", str(tmp_path), "-o", str(tmp_path / "out")]
    result = CliRunner().invoke(main, ["calibrate", str(tmp_path / "no model"), *flags])
    assert result.exit_code == 1 and "7.jpg" in result.stderr and cause in result.stderr
    assert not (tmp_path / "out.work").exists()
