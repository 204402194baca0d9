"""A picture travels as the bytes of a PNG, and is opened only where its pixels are needed."""

import base64
import io
from functools import lru_cache

from PIL import Image

from minigrid_agentloop.errors import EpisodeError

MAX_SIDE = 1024  # pixels


def to_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


@lru_cache(maxsize=256)
def open_picture(png: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(png), formats=["PNG"])
    if max(image.size) > MAX_SIDE:
        raise EpisodeError(
            f"The server's picture is {image.width} x {image.height} pixels, and {MAX_SIDE} a side is the most. "
            "Lower minigrid.env.tile_size."
        )
    return image.convert("RGB")


def from_base64(encoded: object) -> bytes:
    try:
        png = base64.b64decode(str(encoded), validate=True)
        open_picture(png)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise EpisodeError("The server's `image` is not a PNG in base64.") from None
    return png


def to_base64(png: bytes) -> str:
    return base64.b64encode(png).decode()


def blanked(png: bytes) -> bytes:
    return to_png(Image.new("RGB", open_picture(png).size))
