"""Embeddings of hashed n-grams, which a gate adds to each residual stream."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from easydel_core import hashing, sharded_table
from easydel_core.convolution import History
from easydel_core.errors import UserError
from easydel_core.mesh import constrain, round_up
from easydel_like.models.mixers.convolution import convolve
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import PerToken, Tokens

INTEGER_BUFFERS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
SMALLEST_UNDER_ROOT = 1e-6
MULTIPLIER_BITS = 40  # of a new model's, so that a product with any token's id is positive


class NgramCache(NamedTuple):
    ids: Int[Array, "batch longest_less_one"]
    history: History


@dataclasses.dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    """Looks up the n-grams that end at each token. Each head has a run of the table's rows.

    The hash reads its multipliers, primes and offsets from buffers, as `hashing` holds integers.

    Args:
        longest: The longest n-gram. There are as many heads for each length from 2.
        primes: Each head's rows.
        row_multiple: The table's rows are padded to a multiple of it.
        size: The width of all the heads' rows together.
        width: That of one stream.
        norm: It normalises each stream apart, so its `groups` is their number.
        taps: Those of the convolution, which lie `longest` tokens apart.
        end_token: What stands for the tokens before an example, and before an earlier end token.
        image_token: What stands for an image's tokens.
    """

    longest: int
    primes: tuple[int, ...]
    row_multiple: int
    size: int
    width: int
    norm: Norm
    taps: int
    end_token: int
    image_token: int = 0

    def __post_init__(self) -> None:
        if not self.primes or self.size % len(self.primes) or sum(self.primes) >= 2**31:
            raise UserError(
                f"The model's config gives {len(self.primes)} n-gram heads {self.size} features "
                f"and {sum(self.primes):,} rows. The heads must divide the features, and the rows "
                "be fewer than 2**31."
            )

    def __call__(
        self, scope: Scope, x: Hidden, cache: NgramCache | None
    ) -> tuple[Hidden, NgramCache | None]:
        recent, last_ids = self._recent(scope.tokens, cache)
        rows = self._looked_up(scope.child("ple_embedding"), recent, x.dtype)
        keys, value = scope.linears({"key_proj": x.shape[-1], "value_proj": self.width}, rows)
        keys = self.norm(scope, "norm_key", keys).astype(jnp.float32)
        products = keys * self.norm(scope, "norm_query", x)
        match = products.reshape(*x.shape[:2], -1, self.width).sum(-1) / math.sqrt(self.width)
        root = jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), SMALLEST_UNDER_ROOT))
        gated = (jax.nn.sigmoid(root)[..., None] * value[:, :, None]).reshape(x.shape)
        normed = self.norm(scope, "norm_conv", gated).astype(x.dtype)
        history = cache.history if cache else None
        mixed, history = convolve(
            scope, "conv1d", normed, history, taps=self.taps, bias=False, dilation=self.longest
        )
        return (gated + jax.nn.silu(mixed)).astype(x.dtype), cache and NgramCache(last_ids, history)

    def _recent(self, tokens: Tokens, cache: NgramCache | None) -> tuple[list[PerToken], PerToken]:
        """Returns each token, the one before it and so on, and the last few for the cache."""
        ids = tokens.ids
        if tokens.image is not None:
            ids = jnp.where(tokens.image.slot >= 0, self.image_token, ids)
        length, reach = ids.shape[1], self.longest - 1
        earlier = cache.ids if cache else jnp.zeros((len(ids), reach), ids.dtype)
        extended = jnp.concatenate([earlier, ids], axis=1)
        recent = [ids]
        is_cut = jnp.zeros_like(ids, bool)
        for lag in range(1, self.longest):
            before = extended[:, reach - lag :][:, :length]
            is_cut |= (tokens.position < lag) | (before == self.end_token)
            recent.append(jnp.where(is_cut, self.end_token, before))
        return recent, extended[:, length:]

    def _looked_up(self, scope: Scope, recent: list[PerToken], dtype: DTypeLike) -> Hidden:
        heads = len(self.primes)
        drawn = np.random.RandomState(self.primes[0]).randint(2**MULTIPLIER_BITS, size=self.longest)
        starts = (drawn | 1, self.primes, np.cumsum((0, *self.primes[:-1])))
        multipliers, primes, offsets = (
            _integers(scope, name, np.asarray(start))
            for name, start in zip(INTEGER_BUFFERS, starts, strict=True)
        )
        products = map(hashing.times, multipliers, (ids.astype(jnp.uint32) for ids in recent))
        _, *hashes = itertools.accumulate(products, jnp.bitwise_xor)
        by_head = jnp.repeat(jnp.stack(hashes, axis=2), heads // len(hashes), axis=2)
        ids = hashing.remainder(by_head, hashing.narrowed(primes)) + hashing.narrowed(offsets)

        shape = (round_up(sum(self.primes), self.row_multiple), self.size // heads)
        table = scope.child("ngram_embedding").weight("weight", shape, axes=sharded_table.AXES)
        rows = sharded_table.sharded_rows(table, ids.astype(jnp.int32), dtype)
        return constrain(rows.reshape(*ids.shape[:2], -1), ("batch", "length", None))

    def init_cache(self, batch: int, dtype: DTypeLike) -> NgramCache:
        ids = jnp.zeros((batch, self.longest - 1), jnp.int32)
        shape = (batch, (self.taps - 1) * self.longest, self.norm.groups * self.width)
        history = constrain(jnp.zeros(shape, dtype), ("batch", None, None))
        return NgramCache(constrain(ids, ("batch", None)), history)


def _integers(scope: Scope, name: str, start: np.ndarray) -> hashing.Wide:
    """Declares a buffer of 64-bit integers. A model that is made from its config has `start`."""
    digits = hashing.to_digits(start)
    init = jax.nn.initializers.constant(digits)
    return scope.weight(name, digits.shape, init=init, trained=False).astype(jnp.uint32)


def primes_from(start: int) -> Iterator[int]:
    for number in itertools.count(max(start, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
