"""The images among a message's parts, and those in a row's column."""

from typing import Any

from easydel_like.data.images.files import from_base64
from easydel_like.data.reading.row import Row

IMAGE = "\ufdd0"  # stands for an image in a message's content; Unicode reserves it for such uses
IMAGE_COLUMNS = ("images", "image")
IMAGE_TYPES = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "path", "url", "image_url")
OTHER_MEDIA = ("video", "audio")


def is_image_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part["type"] in IMAGE_TYPES if part.get("type") else part.get("image") is not None


def image_in(part: dict[str, Any]) -> Any:
    """Returns what an image part gives, or None if it awaits one from the row's column."""
    if part.get("base64"):
        return from_base64(part["base64"].rpartition(",")[2])
    return next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)


def holds_pixels(value: object) -> bool:
    """Whether a column has a file's content or a Pillow image anywhere in it."""
    if isinstance(value, dict | list):
        return any(map(holds_pixels, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bytes) or hasattr(value, "getexif")


def has_image_column(row: Row) -> bool:
    return any(row.fields.get(name) not in (None, [], "") for name in IMAGE_COLUMNS)


def with_column(row: Row, messages: list[dict[str, Any]], in_parts: list[Any]) -> list[Any]:
    """Returns a chat's images, with the row's column in the parts that await one.

    If no part does, the column's images are put before the first user's text.
    """
    name = next((x for x in IMAGE_COLUMNS if row.fields.get(x) not in (None, [], "")), None)
    given = row.use(name) if name else []
    column = list(given) if isinstance(given, list | tuple) else [given]
    first = next((message for message in messages if message["role"] == "user"), None)
    if column and not in_parts and first:
        first["content"] = IMAGE * len(column) + first["content"]
        return column
    awaited = sum(image is None for image in in_parts)
    if awaited != len(column):
        raise row.error(
            f"its messages have {awaited} part(s) that await an image, and its column has "
            f"{len(column)} image(s). Give as many of each."
        )
    return [column.pop(0) if image is None else image for image in in_parts]


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message as a template takes it: in parts, if it has images."""
    content = message.get("content")
    if not isinstance(content, str) or IMAGE not in content:
        return message
    parts = []
    for number, text in enumerate(content.split(IMAGE)):
        parts += [{"type": "image"}] if number else []
        parts += [{"type": "text", "text": text}] if text else []
    return message | {"content": parts}
