"""vLLM's media connector, with guarded downloads, and images read as a viewer shows them."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from math import ceil
from threading import Lock
from typing import Any

import pybase64
from PIL import Image
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import ImageMediaIO, MediaConnector, MediaWithBytes

from vllm_pti.errors import PTIError
from vllm_pti.images import decode

from .download import Downloader

# Past this, processors fail, or scale the short side up and the long one with it.
MAX_ASPECT, THIN_SIDE = 50, 4096


@dataclass
class Allowance:
    """What one HTTP request may take in, over all of its media."""

    left: float
    refusal: str
    lock: Lock = field(default_factory=Lock)

    def spend(self, amount: int) -> None:
        with self.lock:
            self.left -= amount
            if self.left < 0:
                raise PTIError(self.refusal)


class Intake:
    """One HTTP request's way to its media."""

    def __init__(self, downloader: Downloader, max_bytes: int) -> None:
        self.downloader, pixels = downloader, envs.VLLM_MAX_IMAGE_PIXELS or float("inf")
        self.pixels = Allowance(pixels, f"the request's images have over {pixels:,} pixels")
        self.bytes = Allowance(max_bytes, f"the request's downloads are over {max_bytes:,} bytes")
        self.unsent: set[str] = set()  # Hashes of what is rendered, and not yet with the engine.

    async def async_get_bytes(
        self, url: str, *, timeout: float, allow_redirects: bool, **_: Any
    ) -> bytes:
        """All that the connector asks of its connection."""
        try:
            return await self.downloader.get(url, timeout, allow_redirects, self.bytes.spend)
        except PTIError as error:
            raise VLLMValidationError(f"the URL cannot be fetched: {error}") from None


current_intake: ContextVar[Intake] = ContextVar("pti_intake")


class ImageIO(ImageMediaIO):
    def __init__(self, intake: Intake, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.intake = intake

    def load_base64(self, media_type: str, data: str) -> Any:
        try:
            content = pybase64.b64decode("".join(data.split()), validate=True)
        except ValueError:
            raise PTIError("its data is not valid base64") from None
        return self.load_bytes(content)

    def load_bytes(self, data: bytes) -> Any:
        is_given = "rgba_background_color" in self.kwargs
        background = self.rgba_background_color if is_given else None
        image = decode(data, background, self.intake.pixels.spend)
        if self.image_mode != "RGB":  # The operator wants the file's own channels.
            return super().load_bytes(data)
        return MediaWithBytes(thickened(image), data, {"background": background})


def thickened(image: Image.Image) -> Image.Image:
    """Stretched, not padded, so that evidence boxes still fit the original."""
    short, long = sorted(image.size)
    if long <= MAX_ASPECT * short:
        return image
    long = min(long, max(MAX_ASPECT * short, THIN_SIDE))
    short = ceil(long / MAX_ASPECT)
    return image.resize((long, short) if image.width > image.height else (short, long))


class Connector(MediaConnector):
    def __init__(self, **kwargs: Any) -> None:
        self.intake = current_intake.get()
        # The downloader checks the domains, at each redirect too.
        kwargs.update(connection=self.intake, allowed_media_domains=None)
        super().__init__(**kwargs)

    async def load_from_url_async(self, url: str, media_io: Any, **kwargs: Any) -> Any:
        is_image = isinstance(media_io, ImageMediaIO)
        if is_image:
            media_io = ImageIO(self.intake, image_mode=media_io.image_mode, **media_io.kwargs)
        try:
            return await super().load_from_url_async(url, media_io, **kwargs)
        except (ValueError, RuntimeError, OSError, VLLMValidationError) as error:
            part = "image_url" if is_image else "url"
            raise VLLMValidationError(f"{part}: {error}", parameter=part) from None
