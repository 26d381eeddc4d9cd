"""How the next token is chosen from the logits. Nothing here sorts the vocabulary."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

from easydel_core.errors import UserError
from easydel_like.config.section import MOST_TOKENS

Logits = Float[Array, "rows vocabulary"]
Kept = Bool[Array, "rows vocabulary"]
SIGN_BIT = 1 << 31


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How answers are drawn. The filters apply in the order of the arguments, as in transformers.

    Args:
      max_new_tokens: The longest answer.
      temperature: It divides the logits. 0 takes the likeliest token.
      top_k: Sample among so many of the likeliest tokens; 0 means all.
      top_p: Sample among the likeliest tokens that hold this share of the probability.
      min_p: Leave out tokens that are less likely than this share of the likeliest one.
      repetition_penalty: Above 1, it lowers the logits of tokens in the prompt or the answer so
        far. It applies before the temperature.
      stop: Texts that end an answer, beside the model's stop tokens.

    Example:
      >>> Sampling(max_new_tokens=64, temperature=0.8, top_p=0.95, stop=["Question:"]).stop
      ('Question:',)
    """

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", stop)
        demands = {
            "max_new_tokens": (1 <= self.max_new_tokens <= MOST_TOKENS, f"1 to {MOST_TOKENS:,}"),
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (0 <= self.top_k <= MOST_TOKENS, f"0 to {MOST_TOKENS:,}"),
            "top_p": (0 < self.top_p <= 1, "a share above 0, up to 1"),
            "min_p": (0 <= self.min_p <= 1, "a share from 0 to 1"),
            "repetition_penalty": (self.repetition_penalty > 0, "a factor above 0"),
            "stop": (all(text and isinstance(text, str) for text in stop), "texts, none empty"),
        }
        for name, (is_met, expected) in demands.items():
            if not is_met:
                raise UserError(f"{name} is {getattr(self, name)!r}: expected {expected}.")
        if not self.temperature and (self.top_k or self.top_p < 1 or self.min_p):
            raise UserError(
                "top_k, top_p and min_p apply to sampling. Set a temperature above 0 too."
            )


def choose(
    sampling: Sampling, logits: Logits, seen: Kept | None, keys: Key[Array, " rows"]
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    """Returns each row's next token, and its log-probability.

    That is the model's own at the temperature, or at 1 if greedy, before the penalty and filters.
    """
    logits /= sampling.temperature or 1
    scores = logits
    if seen is not None:
        penalty = sampling.repetition_penalty
        scores = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if sampling.temperature:
        noise = jax.vmap(partial(jax.random.gumbel, shape=scores.shape[1:]))(keys)
        scores = filtered(sampling, scores) + noise
    chosen = _first_best(scores)
    picked = jnp.take_along_axis(logits, chosen[:, None], axis=-1)[:, 0]
    return chosen, picked - jax.nn.logsumexp(logits, axis=-1)


def filtered(sampling: Sampling, scores: Logits) -> Logits:
    """Returns the scores, with -inf for the tokens that `top_k`, `top_p` or `min_p` leave out."""
    if 0 < sampling.top_k < scores.shape[-1]:
        scores = _fewest_best(scores, lambda kept: kept.sum(-1) >= sampling.top_k)
    if sampling.top_p < 1:
        shares = jax.nn.softmax(scores)
        scores = _fewest_best(scores, lambda kept: shares.sum(-1, where=kept) >= sampling.top_p)
    if sampling.min_p:
        least = scores.max(-1, keepdims=True) + math.log(sampling.min_p)
        scores = jnp.where(scores >= least, scores, -jnp.inf)
    return scores


def _first_best(scores: Logits) -> Int[Array, " rows"]:
    """Is `argmax` as two plain reductions, which a CPU vectorises."""
    scores = lax.optimization_barrier(scores)  # so that both see the same rounding
    ids = jnp.arange(scores.shape[-1])
    return jnp.where(scores == scores.max(-1, keepdims=True), ids, ids[-1]).min(-1)


def _fewest_best(scores: Logits, suffice: Callable[[Kept], Bool[Array, " rows"]]) -> Logits:
    """Keeps the fewest best scores that suffice, and their ties. It finds the cut bit by bit."""
    bits = lax.bitcast_convert_type(scores, jnp.uint32)
    sign = jnp.uint32(SIGN_BIT)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # integers in the order of the floats

    def try_bit(number: Int[Array, ""], cut: UInt32[Array, " rows"]) -> UInt32[Array, " rows"]:
        higher = cut | (sign >> jnp.uint32(number))
        return jnp.where(suffice(ranks >= higher[:, None]), higher, cut)

    cut = lax.fori_loop(0, 32, try_bit, jnp.zeros(len(scores), jnp.uint32))
    return jnp.where(ranks >= cut[:, None], scores, -jnp.inf)
