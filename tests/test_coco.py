"""COCO folders as people save them."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from vllm_pti.coco import load_coco
from vllm_pti.errors import PTIError

MASK = np.zeros((20, 30), bool)
MASK[5:15, 10:20] = True
PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
COMPRESSED = rle.encode(np.asfortranarray(MASK, np.uint8))["counts"].decode()


def make(
    root, name="instances.json", stored="images/a.png", picture=(), annotation=(), coding="utf-8"
):
    box = {"image_id": 1, "category_id": 7, "bbox": [10, 5, 10, 10]}
    content = {
        "images": [{"id": 1, "file_name": "a.png", "width": 30, "height": 20, **dict(picture)}],
        "categories": [{"id": 7, "name": "café"}],
        "annotations": [box | dict(annotation)],
    }
    for path in (root / name, root / stored):
        path.parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(json.dumps(content, ensure_ascii=False), coding)
    Image.fromarray(PIXELS).save(root / stored)
    return root


def assert_clean(path):
    (sample,) = load_coco(path).samples
    assert sample.categories == {"café"}
    assert np.array_equal(sample.mask(), MASK) and np.array_equal(sample.image(), PIXELS)
    return sample


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"coding": "utf-8-sig"},
        {"coding": "utf-16"},
        {"name": "annotations/instances_default.json", "stored": "images/default/a.png"},
        {"name": "train/_annotations.coco.json", "stored": "train/a.png"},
        {"name": "result.json", "picture": {"file_name": "../../media/upload/1/a.png"}},
        {"name": "labels.json", "picture": {"file_name": "images\\a.png"}},
        {"picture": {"id": "1"}, "annotation": {"category_id": "7"}},
        {"annotation": {"segmentation": []}},
        {"annotation": {"bbox": [], "segmentation": [[10, 5, 20, 5, 20, 15, 10, 15], [1, 1]]}},
        {"annotation": {"bbox": None, "segmentation": {"size": [20, 30], "counts": COMPRESSED}}},
        {
            "annotation": {
                "bbox": None,
                "iscrowd": 1,
                "segmentation": {"size": [20, 30], "counts": [205, *[10] * 19, 205]},
            }
        },
    ],
    ids=lambda layout: str(layout)[:60],
)
def test_each_layout_reads_the_same(tmp_path, layout):
    assert_clean(make(tmp_path, **layout))


def test_one_split_of_several_is_chosen_by_its_file(tmp_path):
    for split in ("train", "val"):
        make(tmp_path, f"annotations/instances_{split}.json", f"{split}/a.png")
    Image.new("RGB", (30, 20)).save(tmp_path / "train/a.png")
    captions = {"annotations": [{"image_id": 1, "caption": "A café.\n"}]}
    (tmp_path / "annotations/captions_val.json").write_text(json.dumps(captions))
    with pytest.raises(PTIError, match="several annotation files"):
        load_coco(tmp_path)
    assert assert_clean(tmp_path / "annotations/instances_val.json").captions == ["A café."]


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    path, exif = make(tmp_path) / "images/a.png", Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    sample = assert_clean(tmp_path)
    Image.new("RGBA", (30, 20), (9, 9, 9, 0)).save(path)
    assert np.all(np.asarray(sample.image()) == 255)
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(path)
    assert np.array_equal(sample.image(), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    "layout, cause",
    [
        ({"stored": "images/b.png"}, r"Image a\.png, listed in .*, is missing from"),
        ({"name": "instances.txt"}, "has no COCO annotation file"),
        ({"coding": "latin-1"}, "cannot be read as JSON"),
        ({"picture": {"width": "wide"}}, r"images\.0\.width"),
        ({"picture": {"width": 20, "height": 30}}, "rotated by EXIF"),
        ({"annotation": {"image_id": 2}}, "in image 2"),
        ({"annotation": {"bbox": None}}, "neither a mask nor a box"),
        ({"annotation": {"segmentation": {"size": [2, 3], "counts": [6]}}}, "a mask is 3x2"),
        ({"annotation": {"segmentation": {"size": [20, 30], "counts": [6]}}}, "do not add up"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(tmp_path, layout, cause):
    with pytest.raises(PTIError, match=cause):
        (sample,) = load_coco(make(tmp_path, **layout)).samples
        sample.image(), sample.mask()


def test_two_images_that_could_be_meant_are_both_named(tmp_path):
    make(make(tmp_path, stored="one/a.png"), stored="two/a.png")
    with pytest.raises(PTIError, match=r"could be .*one/a\.png or .*two/a\.png"):
        load_coco(tmp_path)


def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path):
    path = make(tmp_path, stored="one/a.png", picture={"file_name": "one/a.png"}) / "instances.json"
    content = json.loads(path.read_bytes())
    content["images"].append(content["images"][0] | {"id": 2, "file_name": "two/a.png"})
    path.write_text(json.dumps(content))
    with pytest.raises(PTIError, match=r"two/a\.png or one/a\.png is missing"):
        load_coco(tmp_path)
