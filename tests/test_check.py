"""`vllm-pti check` passes a sound engine, and fails each kind of faulty one."""

import os
import subprocess

import pytest
from photos import MODEL
from servers import BIN, FLAGS, TWO_WORKERS, V2
from tiny import FLAGS as TINY_FLAGS

matrix = pytest.mark.matrix

# Each is run in the worker's process, as a part of it.
WRONG_LAYOUT = """
probe = PagedCache._probe
PagedCache._probe = lambda self, write: probe(self, write).view(self.rows_shape).mT.flatten()
"""
NO_ROUND_TRIP = "PagedCache._check = lambda self, write: None\n"
SHARED_BLOCKS_EDITED = """
edit = PagedCache.edit
def both(self, jobs):
    edit(self, jobs)
    edit(self, jobs._replace(target=jobs.source, strengths=jobs.strengths * copied(jobs)))
copied = lambda jobs: (jobs.source != jobs.target)[:, None, None].astype("float32")
PagedCache.edit = both
"""


def check(*args, env=None):
    command = list(map(str, [BIN / "vllm-pti", "check", *args, "--enforce-eager"]))
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    print(output := done.stdout + done.stderr)
    faults = [line[6:].split("  ")[0] for line in output.splitlines() if line.startswith("FAULT")]
    return done.returncode, faults, output


def check_with(fault, model, folder):
    code = f"from vllm_pti.paged_cache import PagedCache\n{fault}"
    (folder / "sitecustomize.py").write_text(code)
    return check(model.folder, *TINY_FLAGS, env={"PYTHONPATH": str(folder)})


@matrix
def test_a_real_model_in_its_own_dtype():
    status, faults, output = check(MODEL, *FLAGS, "--dtype", "auto")
    assert (status, faults) == (0, []) and "Steering is right" in output


@pytest.mark.parametrize(
    "family, flags",
    [
        pytest.param("qwen2_vl", ["--dtype", "bfloat16"], marks=pytest.mark.each_release),
        pytest.param("llava_next", ["--pipeline-parallel-size", 2], marks=matrix),
        pytest.param("one_kv_head", ["--tensor-parallel-size", 2], marks=matrix),
    ],
    ids=str,
)
def test_a_sound_engine_passes(tiny, family, flags):
    env = TWO_WORKERS | V2 if 2 in flags else None
    status, faults, output = check(tiny(family).folder, *TINY_FLAGS, *flags, env=env)
    assert (status, faults) == (0, []) and output.count("\nok ") == 5


@matrix
def test_a_wrong_layout_fails_the_round_trip(tiny, tmp_path):
    status, _, output = check_with(WRONG_LAYOUT, tiny("llava"), tmp_path)
    assert status == 1 and "does not survive a round trip" in output


@matrix
def test_a_wrong_layout_that_got_past_the_round_trip_is_found(tiny, tmp_path):
    status, faults, _ = check_with(WRONG_LAYOUT + NO_ROUND_TRIP, tiny("llava"), tmp_path)
    assert status == 1
    assert "Steered logits, against transformers" in faults
    assert "Cached rows, against transformers" in faults


@matrix
def test_steering_that_leaks_into_a_shared_block_is_found(tiny, tmp_path):
    status, faults, _ = check_with(SHARED_BLOCKS_EDITED, tiny("llava"), tmp_path)
    assert (status, faults) == (1, ["Mixed requests on one cached image"])
