"""The `vllm_pti_*` series with two API processes, and the dashboard on a real Prometheus."""

import json
import math
import re
import socket
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
from photos import ask, turn_by
from servers import program, serve, wait_for

pytestmark = pytest.mark.matrix

DOCKER = Path(__file__).parents[1] / "docker"
MISLEADING = ask(text="Describe the dog and the laptop in this image.")


@pytest.fixture(scope="module")
def server():
    with serve("vllm-pti", "--api-server-count", "2") as server:
        yield server


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """With the shipped configuration, at this server's address and a shorter interval."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = (DOCKER / "prometheus.yml").read_text().replace("15s", "1s")
    (folder / "prometheus.yml").write_text(config.replace("vllm-pti:8000", server.url[7:]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = [program("prometheus"), *flags, f"--web.listen-address={address}"]

    def query(expression):
        with suppress(httpx.HTTPError):
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression})
            series = answer.raise_for_status().json()["data"]["result"]
            return [float(one["value"][1]) for one in series]
        return []

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_for(lambda: query("up") == [1], "Prometheus scraped nothing")
            yield query
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def sent(server):
    """Traffic, each request on a new connection, and the counts that its responses imply."""

    def post(messages, **fields):
        body = {"messages": messages, "max_tokens": 30, "temperature": 0} | fields
        return httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()

    counts = Counter()
    for number in range(16):
        post(ask(), max_tokens=1, pti={"vectors": "paper" if number % 4 else "default"})
    post(ask(), max_tokens=1)
    post(ask(), pti={"vectors": "no such"})
    post([turn_by("user", "Hi")], max_tokens=1, pti=True)
    for fields in ({"mode": "detect"}, {"mode": "mitigate"}, {"mode": "mitigate", "threshold": 1}):
        report = post(MISLEADING, sadt=fields)["choices"][0]["sadt"]
        objects = report.get("original", report)["objects"]
        counts["checked"] += len({found["name"] for found in objects})
        counts["flagged"] += len({found["name"] for found in objects if found["hallucinated"]})
    return counts


def test_the_dashboards_queries_all_give_numbers(prometheus, sent):
    panels = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        query = target["expr"].replace("$__rate_interval", "10m")
        wait_for(lambda q=query: any(map(math.isfinite, prometheus(q))), query)


def test_the_counts_add_up_over_both_processes(server, sent):
    def total(name, **labels):
        return server.metric(f"vllm_pti_{name}_total", **labels)

    assert len(set(re.findall(r"(ApiServer_\d).*POST /v1/chat", server.log.read_text()))) == 2
    assert [total("steered_requests", vectors=name) for name in ("default", "paper")] == [4, 12]
    wait_for(lambda: total("edits") == 16, "the edits were not counted")
    assert total("blocks_copied") == server.count("blocks_copied") > 0
    assert total("edit_seconds") == pytest.approx(server.count("edit_ns") / 1e9)
    assert total("objects_checked", method="calibrated") == sent["checked"] > sent["flagged"]
    assert total("objects_flagged", method="calibrated") == sent["flagged"] > 0
    repairs = {name: total("repairs", outcome=name) for name in ("clean", "repaired", "partial")}
    assert repairs["clean"] == repairs["repaired"] + repairs["partial"] == 1


def test_sigterm_in_mid_answer_leaves_no_process(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    with server.chat(ask(), max_tokens=500, stream=True, pti=True) as stream:
        next(stream)
        server.process.terminate()
        server.process.wait(60)

    def is_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(family) >= 3
    wait_for(lambda: all(map(is_gone, family)), "a process outlived the server", 20)
