"""The package, installed beside a vLLM that a user already has, and the Dockerfile."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from photos import MODEL, ask
from servers import BIN, FLAGS, Server

from vllm_pti.local_server import local_server

ROOT = Path(__file__).parents[1]
DOCKERFILE = ROOT / "docker/Dockerfile"
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, **kwargs):
    return subprocess.check_output(list(map(str, command)), text=True, **{"env": ENV} | kwargs)


def test_the_dockerfile_passes_hadolint():
    # The one package that it installs is this folder, which has no version to pin.
    assert run(BIN / "hadolint", "--ignore=DL3013", DOCKERFILE) == ""


def test_without_vllm_a_command_says_what_to_install():
    hide = "import sys; sys.modules['vllm'] = None; from vllm_pti.cli import main; main(['serve'])"
    failure = subprocess.run([sys.executable, "-c", hide], capture_output=True, text=True)
    assert failure.stderr.startswith("Error: This command needs vLLM")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree's files."""
    folder = tmp_path_factory.mktemp("source")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """With vLLM and what it needs, and nothing else."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    install = [BIN / "uv", "pip", "install", "--compile-bytecode", "--python", folder]
    if torch.cuda.is_available():
        run(*install, "-r", ROOT / "requirements/gpu.in")
    else:
        pins = ROOT / "requirements"
        run(*install, "-r", pins / "cpu.in", "--override", pins / "cpu-overrides.txt")
        alias = distribution("vllm")._path
        shutil.copytree(alias, next(folder.glob("lib/*/site-packages")) / alias.name)
    return folder / "bin"


@pytest.mark.matrix
@pytest.mark.parametrize("way", ["Dockerfile", "wheel", "git"])
def test_it_serves_its_shipped_vectors_and_replaces_nothing(way, venv, source, tmp_path):
    pip = [venv / "python3", "-m", "pip"]

    def versions():
        return {
            one["name"]: one["version"] for one in json.loads(run(*pip, "list", "--format=json"))
        }

    run(*pip, "uninstall", "-y", "vllm-pti")
    before = versions()
    if way == "Dockerfile":
        step = re.search(r"python3 -m pip .*", DOCKERFILE.read_text())[0]
        run("sh", "-c", f"{venv}/{step.replace('/source', str(source))}")
    elif way == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        run(*pip, "install", f"{next(tmp_path.glob('*.whl'))}[smolvlm]")
    else:
        run(*pip, "install", f"vllm-pti[smolvlm] @ git+file://localhost{source}")
    assert before.items() < versions().items() and {"vllm", "torch"} <= before.keys()

    command = [venv / "vllm-pti", "serve", "--host=127.0.0.1", MODEL, *FLAGS, "--enforce-eager"]
    log = tmp_path / "log"
    with local_server(
        ["env", "-C", tmp_path, *command], log, os.environ | {"PYTHONPATH": ""}
    ) as up:
        server = Server(*up, log)
        response = server.chat(ask(), pti=True, sadt="detect")
        assert response.pti["applied"] and response.choices[0].sadt["checked"]
        assert server.http.get("/playground/page.js").is_success
