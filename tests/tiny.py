"""A tiny model with its vectors and its oracle, and what any engine must do with it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch
from checkpoints import HEAD_DIM, LAYERS, build
from oracle import FamilyOracle
from photos import DESCRIBE, MODEL, ask, image_part, turn_by
from readings import SIGNALS, TEXT, WORDS, assert_agrees
from servers import BLOCK_SIZE, start
from transformers import AutoConfig

from vllm_pti.strengths import Strengths
from vllm_pti.vectors import Metadata, Vectors

PTI = {"lambda_k_img": 0.4, "lambda_v_img": 0.8, "lambda_k_txt": 0.9, "lambda_v_txt": 1.2}
OTHER = PTI | {"lambda_v_img": -0.7}
BAND = slice(2, 3)  # The paper's layers, in four.
FLAGS = [
    *("--dtype", "float32", "--block-size", BLOCK_SIZE, "--max-model-len", 1024),
    *("--max-num-seqs", 16, "--max-num-batched-tokens", 1024, "--skip-mm-profiling"),
    *("--limit-mm-per-prompt", '{"image": 2, "video": 0}'),
]
# The image is followed by a block of text, so that all of it is published.
CHAT = ask(text=DESCRIBE + " Say what you see." * 7)
TWO_IMAGES = [turn_by("user", image_part("astronaut"), "and", image_part("coffee"), DESCRIBE)]


class Tiny:
    def __init__(self, name, folder):
        self.folder, self.file = folder, folder / "random.vectors"
        build(name, folder)
        heads = AutoConfig.from_pretrained(folder).get_text_config().num_key_value_heads
        random = torch.Generator().manual_seed(0)
        directions = torch.randn(4, LAYERS, heads, HEAD_DIM, generator=random) / HEAD_DIM**0.5
        metadata = Metadata(model=str(folder), recommended=Strengths(**PTI))
        Vectors(directions.numpy(), metadata).save(self.file)

    @cached_property
    def oracle(self):
        return FamilyOracle(self.file, self.folder)

    def flags(self, *more, eager=True):
        named = ["--served-model-name", MODEL, "--vectors", self.file]
        return [self.folder, *FLAGS, *named, *more, *["--enforce-eager"] * eager]

    def serve(self, *more, env=None, eager=True):
        # A lone worker then lives in the engine's process, as on a GPU, and starts sooner.
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (env or {})
        return start("vllm-pti", *self.flags(*more, eager=eager), env=env)

    def assert_steers(self, server):
        """On a cold cache, and then mixed with other requests for the same image."""
        mix = [(CHAT, PTI), (CHAT, None), (CHAT, OTHER), (CHAT, PTI), (TWO_IMAGES, PTI)]
        expected = [self.oracle.answer(*request) for request in mix]
        assert expected[0] != expected[1] != expected[2] != expected[0]
        assert server.answer(CHAT, pti=PTI) == expected[0]
        with ThreadPoolExecutor(len(mix)) as pool:
            assert list(pool.map(lambda one: server.answer(one[0], pti=one[1]), mix)) == expected
        assert server.answer(CHAT) == expected[1]

    def assert_detects(self, server, oracle=None, **fields):
        """Gives each evidence patch's box, by its place among the image's tokens."""
        boxes = {}
        for pti in (PTI, None):
            expected = list((oracle or self.oracle).read(ask(), TEXT, WORDS, pti))
            fields |= {"pti": pti or False, "objects": WORDS, **SIGNALS}
            response = server.detect(ask(), TEXT, **fields)
            assert response.is_success, response.text
            places = assert_agrees(response.json(), expected, BAND)
            patches = [patch for found in response.json()["objects"] for patch in found["evidence"]]
            boxes |= {place: patch["box"] for place, patch in zip(places, patches, strict=True)}
        return boxes
