"""An image file's pixels, as a viewer shows them: upright, opaque and in sRGB."""

from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from vllm_pti.errors import PTIError

FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")
# In these, a further frame is a preview, a depth map or a burst, and one is the picture.
HAS_PRIMARY = ("MPO", "HEIF")
WHITE, BLACK = (255, 255, 255), (0, 0, 0)
NEARLY_WHITE = 240

type Colour = tuple[int, int, int]

register_heif_opener()


def read_image(path: Path) -> Image.Image:
    try:
        return decode(path.read_bytes())
    except (OSError, PTIError) as error:
        raise PTIError(f"Image {path} cannot be read: {error}") from None


def decode(
    data: bytes, background: Colour | None = None, admit: Callable[[int], object] = int
) -> Image.Image:
    """`admit` hears the number of pixels before any is decoded, and may raise."""
    if not data:
        raise PTIError("the file is empty")
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
        admit(image.width * image.height)
        if getattr(image, "is_animated", False) and image.format not in HAS_PRIMARY:
            raise PTIError("it has several frames or pages; send the one that you mean")
        image.load()
    except PTIError:
        raise
    except UnidentifiedImageError:
        raise PTIError(f"the file is broken, or is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise PTIError(f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from None
    except Exception as error:  # Each decoder has exceptions of its own.
        raise PTIError(f"the file is broken: {error}") from None

    with suppress(Exception):  # A viewer ignores EXIF that it cannot read.
        ImageOps.exif_transpose(image, in_place=True)
    profile, shown = image.info.get("icc_profile"), eight_bit(image)
    if not shown.has_transparency_data:
        return in_srgb(shown, profile)
    shown = shown.convert("RGBA")
    return flatten(in_srgb(shown.convert("RGB"), profile), shown.getchannel("A"), background)


def eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        samples = np.asarray(image)
        grey = Image.fromarray((samples // 257).astype(np.uint8))
        if (clear := image.info.get("transparency")) is not None:
            grey.putalpha(Image.fromarray(samples != clear).convert("L"))
        return grey
    if image.mode in ("I", "F", "LAB"):
        raise PTIError(f"its samples (mode {image.mode}) have no usual scale; save it as a PNG")
    return image


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with suppress(OSError, ImageCms.PyCMSError):  # Nor does a broken profile stop a viewer.
            source = ImageCms.ImageCmsProfile(BytesIO(profile))
            if "sRGB" not in ImageCms.getProfileDescription(source):
                pixels = image.convert("RGB") if image.mode == "P" else image
                target = ImageCms.createProfile("sRGB")
                return ImageCms.profileToProfile(pixels, source, target, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def flatten(image: Image.Image, alpha: Image.Image, background: Colour | None) -> Image.Image:
    """On white, unless that would hide all of it, as it does a white logo."""
    flat = Image.composite(image, Image.new("RGB", image.size, background or WHITE), alpha)
    if background is None and alpha.getbbox() and np.asarray(flat).min() >= NEARLY_WHITE:
        return flatten(image, alpha, BLACK)
    return flat
