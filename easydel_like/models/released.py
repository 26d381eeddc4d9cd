"""The quantised formats in which models are released, as `quantization_config` describes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from easydel_core.errors import UserError

REMEDY = (
    "Only MXFP4 and FP8 (e4m3) releases can be expanded. Use the unquantised checkpoint, with "
    "load_in_4bit or load_in_8bit to save memory."
)


class ReleaseFormat(NamedTuple):
    """How a checkpoint is quantised."""

    method: str  # mxfp4 or fp8
    block: tuple[int, ...] = ()  # the rows and columns that share a scale; empty for a whole matrix


def release_format(description: Mapping[str, Any] | None) -> ReleaseFormat | None:
    """Reads a `quantization_config`, and refuses a format that cannot be expanded."""
    if not description:
        return None
    method = description.get("quant_method") if isinstance(description, Mapping) else description
    if not isinstance(description, Mapping) or method not in ("mxfp4", "fp8"):
        raise UserError(f"The model's quantization_config has the method {method!r}. {REMEDY}")
    if method == "mxfp4":
        return ReleaseFormat("mxfp4")
    if description.get("fmt", "e4m3") != "e4m3":
        raise UserError(f"The model's quantization_config has fmt {description['fmt']!r}. {REMEDY}")
    block = description.get("weight_block_size", [128, 128])  # transformers' default
    if block is None:
        return ReleaseFormat("fp8")
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(isinstance(size, int) and size > 0 for size in block):
        raise UserError(
            f"The model's quantization_config has the weight_block_size {block!r}, which should "
            "be two positive numbers. Restore config.json."
        )
    return ReleaseFormat("fp8", tuple(block))
