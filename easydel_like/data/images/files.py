"""An image as a row gives it, and as a person sees it. Pillow is imported when it is needed."""

import base64
import io
import os
import urllib.request
from typing import TYPE_CHECKING, Any

import numpy as np

from easydel_core.errors import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

ImageFile = str | bytes  # an absolute path, or a file's content
MOST_PIXELS = 2**26
MOST_BYTES = 2**28
SECONDS_FOR_A_DOWNLOAD = 60
THUMBNAIL_SIDE = 160


def file_of(given: Any, *, allows_urls: bool) -> ImageFile:
    """Returns the file behind a path, an address, bytes, a Pillow image, or a dict of Parquet's."""
    if isinstance(given, dict):
        given = given.get("bytes") or given.get("path") or given.get("url") or given
    if isinstance(given, bytes):
        return given
    if hasattr(given, "getexif"):
        stream = io.BytesIO()
        _as_seen(given).save(stream, "PNG", compress_level=1)
        return stream.getvalue()
    if not isinstance(given, str | os.PathLike):
        raise UserError(f"the image {given!r:.60} is no path, file content or Pillow image.")
    name = os.fspath(given)
    if name.startswith("data:"):
        return from_base64(name.partition(",")[2])
    if "://" not in name:
        return os.path.abspath(os.path.expanduser(name))
    if not allows_urls or not name.startswith(("http://", "https://")):
        raise UserError(
            f"the image {name:.200} is an address. Give a local path, or for http and https set "
            "allow_image_urls: true."
        )
    try:
        with urllib.request.urlopen(name, timeout=SECONDS_FOR_A_DOWNLOAD) as response:
            return response.read(MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"the image {name:.200} cannot be fetched: {error}.") from None


def from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise UserError(f"an image is not valid Base64 ({error}).") from None


def content_of(file: ImageFile) -> bytes:
    """Returns a file's bytes, and refuses one that is too large."""
    content = file
    if isinstance(file, str):
        try:
            with open(file, "rb") as stream:
                content = stream.read(MOST_BYTES + 1)
        except OSError as error:
            raise UserError(
                f"the image {file} cannot be read: {error.strerror}. A relative path starts at "
                f"{os.getcwd()}."
            ) from None
    assert isinstance(content, bytes)
    if len(content) > MOST_BYTES:
        raise UserError(f"{_named(file)} is over the limit of {MOST_BYTES:,} bytes. Shrink it.")
    return content


def decoded(file: ImageFile, content: bytes) -> "Image":
    """Returns the image in a file's content, upright and in RGB."""
    from PIL import Image

    try:
        image = Image.open(io.BytesIO(content))
        if image.width * image.height <= MOST_PIXELS:
            return _as_seen(image)
    except Image.DecompressionBombError:
        pass
    except UserError:
        raise
    except Exception as error:  # each format's decoder raises its own kinds
        problem = "its format is not known" if "identify" in str(error) else error
        raise UserError(f"{_named(file)} cannot be decoded: {problem}. Replace it.") from None
    raise UserError(f"{_named(file)} is over the limit of {MOST_PIXELS:,} pixels. Shrink it.")


def thumbnail(file: ImageFile) -> str:
    """Returns a small JPEG of an image, in Base64."""
    image = decoded(file, content_of(file))
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return base64.b64encode(stream.getvalue()).decode()


def _named(file: ImageFile) -> str:
    return f"the image {file}" if isinstance(file, str) else "an image"


def _as_seen(image: "Image") -> "Image":
    """Turns an image as its tags say, and lays what is transparent on white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # `convert` would clip 16 bits at 255
        levels = np.asarray(image).clip(0, 65535) / 257
        image = Image.fromarray(np.rint(levels).astype(np.uint8))
    elif image.mode == "F":
        raise UserError("an image holds floats, whose range is not known. Save it as PNG.")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
