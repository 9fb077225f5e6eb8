"""Files as people really save them, against a plain PNG of what a viewer shows."""

import base64
import random
import struct

import numpy as np
import pytest
from photos import DESCRIBE, part_of, photo, saved, turn_by
from PIL import Image, ImageCms

from vllm_pti.errors import PTIError
from vllm_pti.images import decode

CAT = photo("cat")
GREY, FEW = CAT.convert("L"), CAT.quantize(32)
HOLE = np.zeros(CAT.size[::-1], bool)
HOLE[40:120, 60:200] = True


def painted(image, colour):
    """With HOLE in that colour."""
    pixels = np.array(image)
    pixels[HOLE] = colour
    return Image.fromarray(pixels)


def turned(kind, orientation, turn, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(CAT.transpose(turn), kind, exif=exif.tobytes(), **options)


def swapped_profile():
    """sRGB with red and blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
LOGO = painted(Image.new("RGBA", CAT.size, (255, 255, 255, 0)), 255)
# The file, what a viewer shows, and the mean error that its compression allows.
FILES = {
    "EXIF in JPEG": (turned("JPEG", 6, Image.ROTATE_90, quality=98), CAT, 2),
    "EXIF in PNG": (turned("PNG", 8, Image.ROTATE_270), CAT, 0),
    "EXIF in TIFF": (turned("TIFF", 6, Image.ROTATE_90), CAT, 0),
    "mirrored WebP": (turned("WEBP", 2, Image.FLIP_LEFT_RIGHT, lossless=True), CAT, 0),
    "broken EXIF": (saved(CAT, exif=b"Exif\0\0nonsense"), CAT, 0),
    "HEIC": (turned("HEIF", 6, Image.ROTATE_90, quality=95), CAT, 2),
    "AVIF": (saved(CAT, "AVIF", quality=95), CAT, 2),
    "JPEG with a preview": (saved(CAT, "MPO", save_all=True, append_images=[GREY]), CAT, 4),
    "CMYK TIFF": (saved(CAT.convert("CMYK"), "TIFF"), CAT, 0),
    "CMYK JPEG": (saved(CAT.convert("CMYK"), "JPEG", quality=98), CAT, 2),
    "palette": (saved(FEW), FEW, 0),
    "still GIF": (saved(FEW, "GIF"), FEW, 0),
    "16-bit PNG": (saved(DEEP), GREY, 0),
    "16-bit TIFF": (saved(DEEP, "TIFF"), GREY, 0),
    "16-bit PGM": (saved(DEEP, "PPM"), GREY, 0),
    "16-bit with a clear value": (saved(painted(DEEP, 1), transparency=1), painted(GREY, 255), 0),
    "alpha": (saved(painted(CAT.convert("RGBA"), 0)), painted(CAT, 255), 0),
    "grey with alpha": (saved(painted(GREY.convert("LA"), 0)), painted(GREY, 255), 0),
    "a clear colour": (
        saved(painted(CAT, (0, 255, 0)), transparency=(0, 255, 0)),
        painted(CAT, 255),
        0,
    ),
    "white logo": (saved(LOGO), painted(Image.new("RGB", CAT.size), 255), 0),
    "colour profile": (
        saved(Image.merge("RGB", CAT.split()[::-1]), icc_profile=swapped_profile()),
        CAT,
        0.5,
    ),
    "broken profile": (saved(CAT, icc_profile=b"nonsense"), CAT, 0),
}
REFUSED = {
    "is empty": b"",
    "is none of JPEG": b"<html>Not found</html>",
    "broken: image file is truncated": saved(CAT, "JPEG")[:5000],
    "several frames": saved(FEW, "GIF", save_all=True, append_images=[FEW.rotate(90)]),
    "no usual scale": saved(CAT.convert("F"), "TIFF"),
    "pixels": saved(CAT, "BMP")[:18] + struct.pack("<ii", 50_000, 50_000) + saved(CAT, "BMP")[26:],
}


def chat(source):
    return [turn_by("user", part_of(source), DESCRIBE)]


@pytest.mark.parametrize("name", FILES)
def test_the_pixels_are_a_viewers(name):
    data, shown, error = FILES[name]
    image = decode(data)
    assert (image.mode, image.size) == ("RGB", shown.size) and image.getexif().get(0x0112, 1) == 1
    assert np.abs(np.asarray(image, float) - np.asarray(shown.convert("RGB"))).mean() <= error


def test_a_damaged_file_is_read_or_refused_and_raises_nothing_else():
    rng, refused = random.Random(0), 0
    for data, _, _ in list(FILES.values()) * 4:
        damaged = bytearray(data[: rng.choice([None, 30, 300])])
        for _ in range(3):
            damaged[rng.randrange(min(200, len(damaged)))] = rng.randrange(256)
        try:
            assert decode(bytes(damaged)).mode == "RGB"
        except PTIError:
            refused += 1
    assert refused > len(FILES)


@pytest.mark.parametrize("name", ["HEIC", "16-bit PNG", "a clear colour", "white logo"])
def test_the_server_answers_as_for_the_plain_png(default_server, name):
    data, shown, error = FILES[name]
    plain = saved(decode(data) if error else shown.convert("RGB"))
    assert default_server.answer(chat(data)) == default_server.answer(chat(plain))


def test_base64_may_have_line_breaks(default_server):
    lines = base64.encodebytes(saved(CAT)).decode().replace("\n", "\r\n")
    broken = default_server.answer(chat(f"data:image/png;base64,{lines}"))
    assert broken == default_server.answer(chat(saved(CAT)))


@pytest.mark.parametrize("size", [(1, 1), (3, 1), (1, 3000), (20_000, 2)], ids=str)
def test_tiny_and_thin_images_are_steered_and_checked(default_server, size):
    messages = chat(saved(CAT.resize(size)))
    assert default_server.chat(messages, max_tokens=2).pti["applied"]
    (found,) = default_server.detect(messages, "A cat.").json()["objects"]
    assert found["evidence"] and all(0 <= side <= 1 for p in found["evidence"] for side in p["box"])


@pytest.mark.parametrize(
    ("cause", "source"),
    [
        *REFUSED.items(),
        ("not valid base64", "data:image/png;base64,%%%"),
        ("Only base64", "data:image/png,abc"),
        ("--allowed-local-media-path", "file:///photo.png"),
        ("must be either", "photo.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_a_400_that_names_the_cause(default_server, cause, source):
    response = default_server.http.post("/v1/chat/completions", json={"messages": chat(source)})
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_reused_uuid_never_gets_another_pictures_answer(default_server):
    def answer(part, **fields):
        return default_server.answer([turn_by("user", part, DESCRIBE)], **fields)

    def refusal(**fields):
        body = {"messages": [turn_by("user", alone, DESCRIBE)], **fields}
        return default_server.http.post("/v1/chat/completions", json=body).text

    cat, cup = part_of(saved(CAT)), part_of(saved(photo("coffee")))
    alone = {"type": "image_url", "image_url": None, "uuid": "1"}
    assert "is not known here" in refusal()
    assert answer(cat | {"uuid": "1"}) == answer(alone) == answer(cat)
    assert "is not known here" in refusal(cache_salt="another tenant")
    assert answer(cup | {"uuid": "1"}) == answer(cup) != answer(cat)
    assert "has named several files" in refusal()


def test_an_image_that_the_engine_never_got_is_sent_with_the_next_request(default_server):
    """vLLM notes an image as sent before it refuses these sampling parameters."""
    body = {"messages": chat(saved(CAT.rotate(7))), "max_tokens": 1}
    post = default_server.http.post
    assert post("/v1/chat/completions", json=body | {"temperature": -1}).status_code == 400
    assert post("/v1/chat/completions", json=body).status_code == 200
