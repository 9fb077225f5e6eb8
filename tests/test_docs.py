"""The docs' requests, run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from photos import ask, photo
from servers import API_KEY, BIN, FLAGS, Server

from vllm_pti.local_server import local_server

ROOT = Path(__file__).parents[1]
PATH = {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}


def example(page, language, server=None):
    code = re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    return code.replace("http://127.0.0.1:8000", server.url) if server else code


def output(command, folder):
    photo("coffee").save(folder / "photo.jpg")
    env = os.environ | PATH | {"VLLM_API_KEY": API_KEY}
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def test_the_readmes_request(default_server, tmp_path):
    code = example("README.md", "python", default_server).replace('"none"', repr(API_KEY))
    assert "'applied': True" in output([sys.executable, "-c", code], tmp_path)


def test_the_curl_request(default_server, tmp_path):
    code = example("docs/api.md", "sh", default_server)
    code = code.replace("curl", f"curl -H 'Authorization: Bearer {API_KEY}'")
    documented = json.loads(example("docs/api.md", "json", default_server))
    assert json.loads(output(["sh", "-c", code], tmp_path))["pti"] == documented


def test_the_detection_request(default_server, tmp_path):
    code = example("docs/detection.md", "sh", default_server)
    code = code.replace("curl", f"curl -H 'Authorization: Bearer {API_KEY}'")
    objects = json.loads(output(["sh", "-c", code], tmp_path))["objects"]
    assert {found["text"]: found["hallucinated"] for found in objects} == {
        "cup": False,
        "laptop": True,
    }


def test_the_repair_request(default_server, tmp_path):
    code = example("docs/repair.md", "sh", default_server)
    code = code.replace("curl", f"curl -H 'Authorization: Bearer {API_KEY}'")
    (choice,) = json.loads(output(["sh", "-c", code], tmp_path))["choices"]
    assert choice["message"]["content"] and choice["sadt"]["checked"]


def test_the_evaluation_commands(default_server, coco):
    code = example("docs/evaluation.md", "sh", default_server)
    printed = output(["sh", "-ec", code.replace("DIR", "instances.json --max-tokens 8")], coco)
    assert "CHAIRi" in printed and (coco / "runs/pope/report.html").exists()


@pytest.mark.matrix
def test_the_offline_program(tmp_path):
    (tmp_path / "program.py").write_text(example("docs/api.md", "python"))
    assert "cup" in output([sys.executable, "program.py"], tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize("page", ["docs/serving.md", "docs/deployment.md"])
def test_the_command_that_starts_a_server(page, tmp_path):
    """On the small model, and on loopback, since the last --host holds."""
    code = example(page, "sh").replace("\\\n", "").replace("choose-a-key", API_KEY)
    command = ["env", *shlex.split(code.replace("500M", "256M")), *FLAGS, "--enforce-eager"]
    with local_server(command, tmp_path / "log", os.environ | PATH) as up:
        assert Server(*up, None).chat(ask(), pti=True).pti["applied"]
        assert httpx.get(f"{up.url}/v1/models").is_success == (API_KEY not in code)


def test_each_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), page
            titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in titles], page
