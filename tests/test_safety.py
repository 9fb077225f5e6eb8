"""The key, image URLs, limits and the log. Only servers that these tests start are reached."""

import asyncio
import json
import os
import re
import resource
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

import httpx
import psutil
import pytest
from photos import DESCRIBE, MODEL, ask, image_part, part_of, photo, saved, turn_by
from PIL import Image
from vllm_pti.server.download import Downloader, open_socket

from vllm_pti.errors import PTIError
from vllm_pti.launch import read_flags

SECRET = "xyzzy"
CHAT = "/v1/chat/completions"


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, action, rest = self.path.split("/", 2)
        if action == "hang-up":
            return
        self.send_response({"to": 302, "busy": 503, "missing": 404}.get(action, 200))
        self.send_header("Location", unquote(rest))
        self.end_headers()
        self.wfile.write(bytes(33 * 2**20) if action == "large" else saved(photo("cat")))

    def log_message(self, *args):
        pass


@pytest.fixture
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) as server:
        server.paths = []
        # The default server's operator has named the first, and not the second.
        server.named, server.other = (
            f"http://{name}:{server.server_port}" for name in ("localhost", "127.0.0.1")
        )
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def about(*sources):
    return {"messages": [turn_by("user", *map(part_of, sources), DESCRIBE)], "max_tokens": 1}


def fetch(url, hosts=(), seconds=5):
    async def get():
        downloader = Downloader(list(hosts))
        try:
            return await downloader.get(url, seconds, True, int)
        finally:
            await downloader.session.close()

    return asyncio.run(get())


def test_the_defaults(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    _, args = read_flags([])
    assert (args.host, args.allowed_origins) == ("127.0.0.1", [])
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"


def test_the_key_guards_every_route_but_health_metrics_and_the_playground(default_server):
    """vLLM logs each of its app's routes, those outside the schema too."""
    listed = re.findall(r"Route: (/\S*), Methods: ([A-Z, ]+)", default_server.log.read_text())
    routes = {(path, method) for path, methods in listed for method in methods.split(", ")}
    assert {("/invocations", "POST"), ("/tokenize", "POST"), ("/docs", "GET")} <= routes
    for headers in ({}, {"authorization": "Bearer wrong"}):
        for path, method in routes | {("/health/../tokenize", "POST"), ("/metrics/x", "POST")}:
            status = httpx.request(method, default_server.url + path, headers=headers).status_code
            is_open = re.fullmatch(r"/health|/ping|/metrics|/playground(/\w+\.(js|css))?", path)
            assert status == (200 if is_open else 401), (method, path)


NOT_PUBLIC = """127.0.0.2 0.0.0.0 10.0.0.1 172.16.0.1 192.168.0.1 169.254.0.1 100.64.0.1 224.0.0.1
    ::1 :: fe80::1 fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"""


@pytest.mark.parametrize("ip", NOT_PUBLIC.split())
def test_no_socket_is_made_for_an_address_that_is_not_public(ip):
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with pytest.raises(PermissionError, match="is not public"):
        open_socket((family, socket.SOCK_STREAM, 0, "", (ip, 80)))


def test_a_public_address_gets_a_socket():
    """Nothing connects it."""
    with open_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("1.1.1.1", 80))) as made:
        assert made.family == socket.AF_INET


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1", "[::ffff:127.0.0.1]"])
def test_by_default_loopback_is_not_reached(host, name):
    with pytest.raises(PTIError, match="is not public"):
        fetch(f"http://{name}:{host.server_port}/cat/")
    assert not host.paths


def test_a_list_of_hosts_holds_after_a_redirect(host):
    assert fetch(f"{host.named}/to/{host.named}/cat/", ["localhost"]) == saved(photo("cat"))
    with pytest.raises(PTIError, match="does not name its host"):
        fetch(f"{host.named}/to/{host.other}/cat/inner", ["localhost"])
    assert "/cat/inner" not in host.paths


def test_a_proxy_is_used_only_for_named_hosts(host, monkeypatch):
    monkeypatch.setattr(os, "environ", {"http_proxy": host.other})
    with pytest.raises(PTIError, match="proxy would hide"):
        fetch(f"{host.named}/cat/")
    assert not host.paths
    assert fetch(f"{host.named}/cat/", ["localhost"]) and host.paths == [f"{host.named}/cat/"]


def test_a_silent_or_absent_host_is_named_as_the_cause():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        with pytest.raises(PTIError, match=r"took over 0\.06 seconds"):
            fetch(url, ["127.0.0.1"], 0.01)
    with pytest.raises(PTIError, match="ConnectionRefused"):
        fetch(url, ["127.0.0.1"])


def test_the_server_fetches_from_a_named_host_and_is_not_led_to_another(default_server, host):
    fetched = default_server.answer(about(f"{host.named}/cat/")["messages"])
    assert fetched == default_server.answer(ask())
    for url in (f"{host.other}/cat/inner", f"{host.named}/to/{host.other}/cat/inner"):
        for path in (CHAT, "/invocations", "/tokenize"):
            response = default_server.http.post(path, json=about(url))
            assert response.status_code == 400 and "is not public" in response.text
    assert "/cat/inner" not in host.paths


@pytest.mark.parametrize(
    ("action", "cause"),
    [("busy", "HTTP 503"), ("missing", "HTTP 404"), ("hang-up", "Disconnected"), ("large", "over")],
)
def test_a_host_that_fails_gets_a_400_and_no_line_in_the_log(default_server, host, action, cause):
    response = default_server.http.post(CHAT, json=about(f"{host.named}/{action}/{SECRET}"))
    assert response.status_code == 400 and cause in response.text
    assert SECRET not in default_server.log.read_text()


def test_no_prompt_or_image_is_logged(default_server, host):
    post, text = default_server.http.post, f"A {SECRET} dog."
    for fields in ({"sadt": "mitigate"}, {"stream": True}, {"max_tokens": 10**6}, {"pti": text}):
        post(CHAT, json={"messages": ask(text=text), "max_tokens": 8} | fields)
    post(CHAT, json={"messages": ask(text=f"<image><image>{text}")})
    post(CHAT, json={"messages": [{"role": "user", "content": [{"type": text}]}]})
    assert default_server.detect(ask(text=text), text).is_success
    for source in (
        {"type": "url", "url": f"{host.named}/busy/{SECRET}"},
        {"type": "url", "url": f"data:{SECRET}"},
    ):
        chat = [turn_by("user", {"type": "image", "source": source}, text)]
        body = {"model": MODEL, "messages": chat, "max_tokens": 1}
        assert post("/v1/messages", json=body).status_code == 400
    log = default_server.log.read_text()
    assert SECRET not in log and image_part("cat")["image_url"]["url"][100:140] not in log


def blank(side):
    return saved(Image.new("1", (side, side)))


TOO_MUCH = {
    "Content Too Large": lambda: about(bytes(25 * 2**20)),
    "too many values": lambda: {"messages": [{"role": "user", "content": ""}] * 500_000},
    "it has over 178,956,970 pixels": lambda: about(blank(30_000)),
    "images have over 178,956,970 pixels": lambda: about(*[blank(9000)] * 40),
    "At most 64 image": lambda: about(*[blank(1)] * 65),
    "maximum context length": lambda: {"messages": ask(text="dog " * 5_000_000)},
    "sadt.objects": lambda: {"messages": ask(), "sadt": {"objects": ["dog"] * 2001}},
    "sadt.rounds": lambda: {"messages": ask(), "sadt": {"mode": "mitigate", "rounds": 9}},
    "at most 128": lambda: {"messages": ask(), "n": 10_000},
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_past_a_limit_the_refusal_fits_in_a_cap_on_memory_and_time(default_server, cause):
    process, body = psutil.Process(default_server.process.pid), json.dumps(TOO_MUCH[cause]())
    before = process.rlimit(resource.RLIMIT_DATA)
    process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 3 * 2**29, before[1]))
    try:
        headers = {"content-type": "application/json"}
        response = default_server.http.post(CHAT, content=body, headers=headers, timeout=30)
    finally:
        process.rlimit(resource.RLIMIT_DATA, before)
    assert response.status_code in (400, 413) and cause in response.text
    assert default_server.chat(ask(), max_tokens=1).choices


def test_a_body_of_unstated_length_is_limited_too(default_server):
    chunks, headers = (b" " * 2**20 for _ in range(33)), {"content-type": "application/json"}
    assert default_server.http.post(CHAT, content=chunks, headers=headers).status_code == 413
