"""A batch as the decoder sees it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from easydel_core import noise
from easydel_core.attention import Gap

PerToken = Int[Array, "batch length"]


class ImageTokens(NamedTuple):
    """What images mean for each token. All but `lag` and `slot` are 0 on text.

    Attributes:
        slot: Which of the tower's results takes its embedding's place, or -1. Results are counted
            within each row of `Patches`.
        ahead: How many tokens of its image follow it.
        lag: How far three-axis RoPE's first position is behind `Tokens.position`.
        row: What the second position adds to the first.
        column: What the third adds.
    """

    slot: PerToken
    ahead: PerToken
    lag: PerToken
    row: PerToken
    column: PerToken


class Patches(NamedTuple):
    """A batch's images, packed. Each row holds those of one data shard's rows of tokens.

    The patches that become one token lie together, row by row.

    Attributes:
        pixels: Each patch's values, as the image processor gives them.
        tile: Numbers the images or tiles, within which patches see each other. It is 0 on padding.
        window: Likewise numbers the windows, for a tower that has them.
        row: The patch's row in its tile.
        column: Its column.
        rows: The rows of patches in its tile.
        columns: The columns.
    """

    pixels: Float[Array, "batch length depth"]
    tile: PerToken
    window: PerToken
    row: PerToken
    column: PerToken
    rows: PerToken
    columns: PerToken


class Tokens(NamedTuple):
    """A batch of rows. Each entry speaks of one token, so rows can be reordered or cut anywhere.

    Attributes:
        ids: The token.
        index: Its place in the row.
        position: Its place in its own example. It is 0 for padding.
        example_length: The length of that example. In training it is 0 for padding.
        seeds: Its seed for dropout. None turns dropout off.
        gap: Where answers share a prompt, the earlier answers that lie between that prompt and the
            token's own answer. It does not see them, and `position` does not count them.
        image: Where the batch has images.
        patches: Those images. They alone are not by token, and only the embedding reads them.
    """

    ids: PerToken
    index: PerToken  # type: ignore[assignment]
    position: PerToken
    example_length: PerToken
    seeds: PerToken | None = None
    gap: Gap | None = None
    image: ImageTokens | None = None
    patches: Patches | None = None

    @classmethod
    def of(cls, ids: PerToken, segment_ids: PerToken, seeds: PerToken | None = None) -> "Tokens":
        """Describes rows in which `segment_ids` numbers the examples, with 0 for padding.

        A padding token sees only itself.
        """
        index = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
        padding = segment_ids == 0
        is_first = padding | (segment_ids != jnp.roll(segment_ids, 1, axis=1))
        is_last = padding | (segment_ids != jnp.roll(segment_ids, -1, axis=1))
        first = lax.cummax(jnp.where(is_first, index, 0), axis=1)
        last = lax.cummin(jnp.where(is_last, index, ids.shape[1] - 1), axis=1, reverse=True)
        return cls(ids, index, index - first, jnp.where(padding, 0, last - first + 1), seeds)

    def sharing(self, lengths: PerToken, prefix_lengths: PerToken | None = None) -> "Tokens":
        """Returns these tokens, with some examples going on from the start of an earlier one.

        Args:
            lengths: How many tokens each token's example has left out at its start. It sees those
                of the nearest example before it that has left out none.
            prefix_lengths: If given, it sees only so many there. The rest are those of the nearest
                example that has left out no more than its prefix.
        """
        start = self.index - self.position

        def nearest_start(has_left_out: PerToken) -> PerToken:
            return lax.cummax(jnp.where(has_left_out == 0, start, 0), axis=1)

        of_prompt = lengths if prefix_lengths is None else lengths - prefix_lengths
        prompt_start = nearest_start(of_prompt)
        gap = Gap(prompt_start + of_prompt, start)
        if prefix_lengths is not None:
            gap = gap._replace(earlier=Gap(nearest_start(lengths) + prefix_lengths, prompt_start))
        return self._replace(
            position=self.position + lengths,
            example_length=self.example_length + lengths,
            gap=gap,
        )

    def fold(self, value: jax.Array | int) -> "Tokens":
        """Returns the same tokens with seeds for another use of dropout."""
        return self if self.seeds is None else self._replace(seeds=noise.fold(self.seeds, value))
