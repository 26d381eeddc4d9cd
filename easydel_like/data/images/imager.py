"""What a family's processor makes of an image: the text in place of its mark, and its patches.

The pixels come from transformers' Pillow classes, which need no torch.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import xxhash
from einops import rearrange

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import RunConfig
from easydel_like.data.images.files import ImageFile, content_of, decoded, file_of
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.runtime.environment import importing_transformers

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_KEYS = ("image_size", "image_resize_algorithm", "allow_image_urls")
FAKE_TOKEN = "<fake_token_around_image>"


class Processed(NamedTuple):
    text: str
    tiles: list[np.ndarray]  # each is [rows, columns, the values of a patch]
    columns: int = 0  # of its tokens, if they have three-axis positions


class Picture(NamedTuple):
    """An image in an example. It is decoded again for each batch, and never stored as floats."""

    file: ImageFile
    digest: str  # of the file's content
    imager: "Imager"
    tokens: int  # the placeholders that it fills
    columns: int  # as in `Processed`
    start: int = 0  # its first placeholder's place in the example
    stop: int = 0  # the place after its last

    @property
    def name(self) -> str:
        """Its path, or else its digest."""
        return self.file if isinstance(self.file, str) else self.digest

    def tiles(self) -> list[np.ndarray]:
        return self.imager.process(decoded(self.file, self.content())).tiles

    def content(self) -> bytes:
        content = content_of(self.file)
        if xxhash.xxh3_64_hexdigest(content) != self.digest:
            raise UserError(f"The image {self.name} has changed since it was read. Put it back.")
        return content


@dataclasses.dataclass(frozen=True)
class Imager:
    """A model's image processor, as plain values.

    Attributes:
      kind: How the name of transformers' class starts.
      settings: That class's, as JSON.
      token_ids: The placeholder, whose embedding an image's replaces, and then any marks that open
        and close an image.
      tokens: Their texts.
      patch: The pixels along a patch's side, where the settings lack it.
      side: The patches along a tile's side, if the tower takes only one size.
      tokens_per_tile: The placeholders of such a tile.
    """

    kind: str
    settings: str
    token_ids: tuple[int, ...]
    tokens: tuple[str, ...]
    patch: int = 0
    side: int = 0
    tokens_per_tile: int = 0
    image_size: int | tuple[int, int] | None = None
    image_resize_algorithm: str = "bilinear"
    allow_image_urls: bool = False

    @classmethod
    def of(
        cls,
        settings: dict[str, Any],
        tokenizer: Tokenizer,
        config: RunConfig,
        *,
        kind: str,
        token_ids: Sequence[int],
        **of_model: Any,
    ) -> Self:
        if config.processor_kwargs:
            settings = _changed(kind, settings, config.processor_kwargs)
        tokens = tuple(tokenizer.convert_ids_to_tokens(list(token_ids)))
        keys = {key: getattr(config, key) for key in IMAGE_KEYS}
        described = json.dumps(settings, sort_keys=True)
        return cls(kind, described, tuple(token_ids), tokens, **of_model, **keys)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Undoes `dataclasses.asdict`, after which JSON made lists of the tuples."""
        hashable: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()}
        return cls(**hashable)

    @property
    def token_id(self) -> int:
        """The placeholder."""
        return self.token_ids[0]

    @property
    def mark(self) -> str:
        """What the chat template writes for an image."""
        return self.tokens[1] if self.kind == "Gemma3" else self.tokens[0]

    def read(self, given: object) -> tuple[Picture, str]:
        """Checks an image that a row gives, and returns it with the text for its mark."""
        file = file_of(given, allows_urls=self.allow_image_urls)
        content = content_of(file)
        size = decoded(file, content).size
        try:
            text, columns = _outline(self, size)
        except UserError:
            raise
        except ValueError as error:
            name = file if isinstance(file, str) else "an image"
            raise UserError(f"{name} has {size[0]}×{size[1]} pixels: {error}.") from None
        digest = xxhash.xxh3_64_hexdigest(content)
        return Picture(file, digest, self, text.count(self.tokens[0]), columns), text

    def process(self, image: "Image") -> Processed:
        from PIL import Image, ImageOps

        resample = Image.Resampling[self.image_resize_algorithm.upper()]
        if isinstance(self.image_size, int):
            image = ImageOps.pad(image, (self.image_size, self.image_size), resample)
        elif self.image_size:
            image = image.resize(self.image_size, resample)
        return PROCESSES[self.kind](self, _processor(self.kind, self.settings), image)


def set_imager(tokenizer: Tokenizer, imager: Imager) -> None:
    """Attaches it to the tokenizer, as a processor would, so that it goes wherever that does."""
    tokenizer.easydel_like_imager = imager


def imager_of(tokenizer: Tokenizer | None) -> Imager | None:
    return getattr(tokenizer, "easydel_like_imager", None)


@lru_cache(maxsize=4096)
def _outline(imager: Imager, size: tuple[int, int]) -> tuple[str, int]:
    """Returns the text and the columns of any image of this size."""
    from PIL import Image

    text, tiles, columns = imager.process(Image.new("RGB", size))
    if imager.side and tiles[0].shape[:2] != (imager.side, imager.side):
        raise UserError(
            f"the processor gives tiles of {tiles[0].shape[:2]} patches, and the tower takes "
            f"{imager.side} a side. Leave the size of a tile as the model has it."
        )
    return text, columns


@lru_cache(maxsize=4)
def _processor(kind: str, settings: str) -> Any:
    with importing_transformers():
        import transformers

        name = f"{kind}ImageProcessor"  # before transformers 5, that was the one for Pillow
        found = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name, None)
    if found is None:
        raise UserError(f"This transformers has no {name}. Upgrade it.")
    return found.from_dict(json.loads(settings))


def _changed(kind: str, settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns a processor's settings with `processor_kwargs`, of which it must know each."""
    processor = _processor(kind, json.dumps(settings))
    known = {*settings, *dir(processor), "min_pixels", "max_pixels"}  # Qwen turns these into `size`
    if unknown := sorted(changes.keys() - known):
        hint = did_you_mean(unknown[0], known) or f" It has {', '.join(sorted(settings))}."
        raise UserError(f"processor_kwargs.{unknown[0]} is no setting of an image processor.{hint}")
    if changes.get("do_pan_and_scan"):
        raise UserError("do_pan_and_scan is not supported. Give each crop as an image of its own.")
    overruling = ("min_pixels", "max_pixels") if "size" in changes else ()
    return {name: x for name, x in settings.items() if name not in overruling} | changes


def _in_patches(tile: np.ndarray, patch: int) -> np.ndarray:
    whole = tile[:, : tile.shape[1] // patch * patch, : tile.shape[2] // patch * patch]
    return rearrange(whole, "c (row y) (column x) -> row column (c y x)", y=patch, x=patch)


def _qwen(imager: Imager, processor: Any, image: "Image") -> Processed:
    result = processor([image], return_tensors="np")
    merge = processor.merge_size
    _, rows, columns = (result["image_grid_thw"][0] // merge).tolist()
    by_block = "(row column y x) values -> (row y) (column x) values"
    grid = rearrange(result["pixel_values"], by_block, row=rows, y=merge, x=merge)
    return Processed(imager.tokens[0] * rows * columns, [grid], columns)


def _gemma3(imager: Imager, processor: Any, image: "Image") -> Processed:
    [tile] = processor([image], do_pan_and_scan=False, return_tensors="np")["pixel_values"]
    token, opening, closing = imager.tokens
    text = f"\n\n{opening}{token * imager.tokens_per_tile}{closing}\n\n"
    return Processed(text, [_in_patches(tile, imager.patch)])


def _gemma4(imager: Imager, processor: Any, image: "Image") -> Processed:
    result = processor([image], return_tensors="np")
    columns, rows = (result["image_position_ids"][0].max(0) + 1).tolist()
    grid = result["pixel_values"][0, : rows * columns].reshape(rows, columns, -1)
    token, opening, closing = imager.tokens
    count = rows * columns // processor.pooling_kernel_size**2
    return Processed(opening + token * count + closing, [grid])


def _smolvlm(imager: Imager, processor: Any, image: "Image") -> Processed:
    result = processor([[image]], return_row_col_info=True, return_tensors="np")
    rows, columns = (int(result[name][0][0]) for name in ("rows", "cols"))
    placeholders = imager.tokens[0] * imager.tokens_per_tile
    lines = [
        "".join(f"{FAKE_TOKEN}<row_{row + 1}_col_{n + 1}>{placeholders}" for n in range(columns))
        for row in range(rows)
    ]
    whole = f"{FAKE_TOKEN}<global-img>{placeholders}{FAKE_TOKEN}"
    text = "\n".join([*lines, "", whole]) if lines else whole
    return Processed(text, [_in_patches(tile, imager.patch) for tile in result["pixel_values"][0]])


PROCESSES: dict[str, Callable[[Imager, Any, "Image"], Processed]] = {
    "Qwen2VL": _qwen,
    "Gemma3": _gemma3,
    "Gemma4": _gemma4,
    "Idefics3": _smolvlm,
    "SmolVLM": _smolvlm,
}
