"""How a part of a layer describes the values that it can keep for the backward pass."""

from typing import NamedTuple


class KeptValue(NamedTuple):
    """A value marked with `jax.ad_checkpoint.checkpoint_name`, as `plan --auto` weighs it.

    Attributes:
        width: Its features for one token.
        flops: What computing it costs one token.
        is_split: Whether `tp` divides its features.
        is_result: Whether it is a feed-forward's result, which the backward pass needs only if a
            norm follows.

    Example:
        >>> KeptValue(width=4096, flops=2 * 1024 * 4096).is_split
        True
    """

    width: int
    flops: float
    is_split: bool = True
    is_result: bool = False
