"""A frozen embedding table or output head in which a few tokens' vectors are trained."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


@struct.dataclass
class TrainableTokens:
    """Stands for `w` with the vectors of `token_ids` replaced by `rows`, as in PEFT."""

    w: jax.Array  # [vocabulary, width], or [width, vocabulary] for an output head
    rows: Float[Array, "tokens width"]
    token_ids: tuple[int, ...] = struct.field(pytree_node=False)
    vocabulary_axis: int = struct.field(pytree_node=False, default=0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def original_rows(self) -> Float[Array, "tokens width"]:
        """Returns the frozen vectors that `rows` replace."""
        table = jnp.moveaxis(self.w, self.vocabulary_axis, 0)
        return table[np.array(self.token_ids)]

    def materialize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Returns the whole table with the trained rows in place."""
        table = jnp.moveaxis(jnp.asarray(self.w, dtype), self.vocabulary_axis, 0)
        table = table.at[np.array(self.token_ids)].set(self.rows.astype(dtype))
        return jnp.moveaxis(table, 0, self.vocabulary_axis)

    def replace_rows(
        self, looked_up: Float[Array, "*ids width"], ids: Int[Array, "*ids"]
    ) -> Float[Array, "*ids width"]:
        """Puts the trained rows into `looked_up`, which holds `w`'s rows for `ids`."""
        matches = ids[..., None] == np.array(self.token_ids)
        trained = jnp.matmul(matches.astype(self.rows.dtype), self.rows, precision="highest")
        return jnp.where(matches.any(-1, keepdims=True), trained.astype(looked_up.dtype), looked_up)

    def as_head(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns an input and a table, [vocabulary, width + tokens], whose product is the logits.

        The change in each trained token's logit rides along as one more feature of `x`. The table
        then stays constant, so the loss forms no gradient of its size.
        """
        table = jnp.moveaxis(self.w, self.vocabulary_axis, 0).astype(x.dtype)
        change = self.rows.astype(jnp.float32) - self.original_rows().astype(jnp.float32)
        selectors = jnp.arange(len(table))[:, None] == np.array(self.token_ids)
        inputs = jnp.concatenate([x, x @ change.T.astype(x.dtype)], axis=-1)
        return inputs, jnp.concatenate([table, selectors.astype(x.dtype)], axis=-1)


def train_tokens(
    table: jax.Array, token_ids: tuple[int, ...], vocabulary_axis: int, dtype: DTypeLike
) -> TrainableTokens:
    """Wraps a table, with the trained rows starting as the table's own."""
    rows = jnp.moveaxis(table, vocabulary_axis, 0)[np.array(token_ids)]
    return TrainableTokens(table, rows.astype(dtype), token_ids, vocabulary_axis)
