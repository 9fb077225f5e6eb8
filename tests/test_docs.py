"""The docs' requests, run as they are written."""

import json
import re
import subprocess
import sys
from pathlib import Path

from photos import photo
from servers import API_KEY, HOOK_FLAGS

ROOT = Path(__file__).parents[1]


def example(page, language, server):
    code = re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    return code.replace("http://127.0.0.1:8000", server.url)


def output(command, folder):
    photo("coffee").save(folder / "photo.jpg")
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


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


def test_the_documented_flags_are_those_that_are_tested():
    assert set(HOOK_FLAGS) <= set((ROOT / "docs/serving.md").read_text().split())
