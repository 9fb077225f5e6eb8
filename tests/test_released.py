"""`vllm-pti import`, on files in the PTI authors' format."""

import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from vllm_pti.cli import main
from vllm_pti.vectors import Vectors


def released(seed, layers=11):
    """Layers are listed backwards, and there are enough for text order to differ from number's."""
    tensors = torch.randn(2, layers, 1, 3, 8, generator=torch.Generator().manual_seed(seed)).half()
    tensors[0, 0, 0, 0] = 0
    keys, values = (dict(reversed(list(enumerate(part)))) for part in tensors)
    return {"keys": keys, "values": values, "device": "cuda:0"}, tensors[:, :, 0].float()


def run_import(folder, image, text, *flags, model="llava-hf/llava-1.5-7b-hf"):
    for name, content in (("image.pt", image), ("text.pt", text)):
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        else:
            torch.save(content, folder / name)
    files = [str(folder / name) for name in ("image.pt", "text.pt", "out")]
    return CliRunner().invoke(
        main, ["import", *files[:2], "--model", model, "-o", files[2], *flags]
    )


def test_directions_are_kept_in_order_with_unit_heads(tmp_path):
    (image, image_tensors), (text, text_tensors) = released(0), released(1)
    assert run_import(tmp_path, image, text).exit_code == 0
    vectors = Vectors.load(tmp_path / "out")
    expected = torch.nn.functional.normalize(torch.cat([image_tensors, text_tensors]), dim=-1)
    np.testing.assert_allclose(vectors.directions, expected, atol=1e-6)
    assert vectors.metadata.recommended.values() == [0.1, 0.6, 0.1, 0.6]


def test_other_models_get_only_the_strengths_that_are_asked_for(tmp_path):
    content, _ = released(0)
    assert "recommends no strengths" in run_import(tmp_path, content, content, model="a/b").stdout
    run_import(tmp_path, content, content, "--recommend", "0.2", "-1", model="a/b")
    assert Vectors.load(tmp_path / "out").metadata.recommended.values() == [0.2, -1, 0.2, -1]
    assert run_import(tmp_path, content, content, "--recommend", "nan", "1").exit_code == 2


def test_a_pickles_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    result = run_import(tmp_path, {"keys": MakesAFolder()}, released(0)[0])
    assert result.exit_code == 1 and "was not run" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text, cause",
    [
        (b"", "truncated"),
        (b"PK\x03\x04cut", "truncated"),
        (torch.ones(3), 'should hold "keys" and "values"'),
        ({"keys": {1: torch.ones(1, 3, 8)}, "values": {}}, "every layer from 0"),
        ({"keys": [torch.ones(3, 8)], "values": [torch.ones(3, 8)]}, r"shape [3, 8]"),
        ({"keys": [torch.ones(1, 3, 8) / 0], "values": [torch.ones(1, 3, 8)]}, "not finite"),
        (released(0, layers=4)[0], "not for one model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_an_earlier_output_survives(tmp_path, text, cause):
    (tmp_path / "out").write_text("earlier")
    result = run_import(tmp_path, released(0)[0], text)
    assert result.exit_code == 1 and cause in result.stderr and "text.pt" in result.stderr
    assert (tmp_path / "out").read_text() == "earlier"
