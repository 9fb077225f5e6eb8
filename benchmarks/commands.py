"""Times what users call, apart from chats over HTTP, on small and large inputs.

python benchmarks/commands.py --coco DIR [PART ...]
"""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import click

from vllm_pti.bench.chats import Chats, find_photos
from vllm_pti.catalog import Catalog, shipped
from vllm_pti.cli.options import coco_option
from vllm_pti.coco import load_coco
from vllm_pti.contrasts import PROMPT
from vllm_pti.evaluation.endpoint import Endpoint
from vllm_pti.local_server import CPU_ENV, local_server
from vllm_pti.precision import chosen_dtype
from vllm_pti.vectors import Vectors

MODEL, ONE_TILE = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
TILE_FLAG = f"--mm-processor-kwargs={json.dumps(ONE_TILE)}"
BIN = Path(sys.executable).parent


def timed(name: str, work: Callable[..., Any], *args: Any, repeats: int = 1, **kwargs: Any) -> Any:
    seconds = []
    for _ in range(repeats):
        started, result = time.perf_counter(), work(*args, **kwargs)
        seconds.append(time.perf_counter() - started)
    print(f"| {name} | {median(seconds):.3g} |", flush=True)
    return result


def cli(*args: Any) -> None:
    subprocess.run([BIN / "vllm-pti", *map(str, args)], check=True, capture_output=True)


def captions_of(coco: Path) -> list[str]:
    return [caption for sample in load_coco(coco).samples for caption in sample.captions]


def chats_about(coco: Path, count: int) -> list[list[Any]]:
    chats, text = Chats(find_photos(coco), True), {"type": "text", "text": PROMPT}
    return [
        [{"role": "user", "content": [chats.image(Random(), False), text]}] for _ in range(count)
    ]


def quick(coco: Path, work: Path) -> None:
    timed("`--help`", cli, "--help", repeats=9)
    timed("`inspect`", cli, "inspect", shipped(MODEL)["default"], repeats=9)


def vectors(coco: Path, work: Path) -> None:
    file = shipped(MODEL)["default"]
    for count in (10, 100):
        arguments = [f"{n}={file}" for n in range(count)], MODEL, Vectors.load(file).shape
        timed(f"Loading {count} vectors files", Catalog.load, *arguments, repeats=9)
        tracemalloc.start()
        Catalog.load(*arguments)
        print(f"| ({tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB) | |")
        tracemalloc.stop()


def extract(coco: Path, work: Path) -> None:
    for pairs in (5, 50):
        flags = ["--coco", coco, "--pairs", pairs, TILE_FLAG, "-o", work / "file"]
        timed(f"`extract`, {pairs} pairs", cli, "extract", MODEL, *flags)


def scoring(coco: Path, work: Path) -> None:
    """Each answer is 35 random captions, which is about as long as a real one."""
    captions, samples, rng = captions_of(coco), load_coco(coco).samples, Random(0)

    class Parrot(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_error(404)

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["content-length"]))
            message = {"content": " ".join(rng.choices(captions, k=35))}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *args: Any) -> None:
            pass

    data = json.loads(next(coco.rglob("instances*.json")).read_text())
    paths, copies = {sample.path.name: sample.path for sample in samples}, 5000 // len(samples)
    many: dict[str, Any] = {"categories": data["categories"], "images": [], "annotations": []}
    for copy in range(copies):
        for image in data["images"]:
            name = f"{copy}-{image['id']}"
            photo = paths[Path(image["file_name"]).name].read_bytes()
            (work / f"{name}.jpg").write_bytes(photo + bytes(copy))
            many["images"].append(image | {"id": name, "file_name": f"{name}.jpg"})
        many["annotations"] += [
            one | {"image_id": f"{copy}-{one['image_id']}"} for one in data["annotations"]
        ]
    (work / "instances.json").write_text(json.dumps(many))
    with ThreadingHTTPServer(("127.0.0.1", 0), Parrot) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        run = ["eval", "chair", "--coco", work / "instances.json", "-o", work / "run", "--model=a"]
        cli(*run, "--url", f"http://127.0.0.1:{server.server_port}", "--concurrency=4")
    for count in (50, copies * len(samples)):
        timed(f"`eval chair --rescore`, {count} answers", cli, *run, "--rescore", "--limit", count)


def serving(coco: Path, work: Path) -> None:
    flags = ["serve", MODEL, "--host=127.0.0.1", "--enforce-eager", "--block-size=32", TILE_FLAG]
    flags += ["--skip-mm-profiling", f"--dtype={chosen_dtype()}"]
    for name in ("vllm", "vllm-pti"):
        server = local_server([BIN / name, *flags], work / "log")
        url = timed(f"Start-up of `{name} serve`", server.__enter__).url
        try:
            if name == "vllm-pti":
                detection(coco, Endpoint(url))
        finally:
            server.__exit__(None, None, None)


def detection(coco: Path, endpoint: Endpoint) -> None:
    captions = captions_of(coco)[:30]
    for name, count in (("first", 1), ("a", 1), ("a", 30), ("a", 300)):
        text, (messages,) = " ".join((captions * 10)[-count:]), chats_about(coco, 1)
        label = f"Detect route, {name} text of {len(text.split())} words"
        report = timed(label, endpoint.detect, {"messages": messages, "text": text}).sadt
        print(f"| ({len({found.name for found in report.objects})} distinct objects) | |")


def offline(coco: Path, work: Path) -> None:
    from vllm import LLM, SamplingParams

    from vllm_pti.offline import detect, engine_args, mitigate, steered

    engine = {"enforce_eager": True, "block_size": 32, "skip_mm_profiling": True}
    llm = LLM(MODEL, dtype=chosen_dtype(), mm_processor_kwargs=ONE_TILE, **engine, **engine_args())
    plain = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True)
    detect(llm, chats_about(coco, 1), ["A cat."])
    for count in (1, 32):
        for name, params in [("plain", plain), ("steered", steered(llm, plain))] * 2:
            chats = chats_about(coco, count)
            outputs = timed(f"Offline, {count} {name}", llm.chat, chats, params, use_tqdm=False)
        answers = [output.outputs[0] for output in outputs]
        timed(f"Offline `detect`, {count}", detect, llm, chats, answers, pti=True)
        timed(f"Offline `mitigate`, {count}", mitigate, llm, chats, answers, plain, pti=True)


PARTS = {part.__name__: part for part in (quick, vectors, scoring, extract, serving, offline)}


@click.command(help=__doc__)
@coco_option(required=True)
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1)
def main(coco: Path, parts: tuple[str, ...]) -> None:
    os.environ.update(CPU_ENV | {"VLLM_NO_USAGE_STATS": "1"} | os.environ)
    print("| what | seconds |")
    for name in parts or PARTS:
        with TemporaryDirectory() as work:
            PARTS[name](coco, Path(work))


if __name__ == "__main__":
    main()
