"""Generation with a KV cache. It is for checking a result, not for serving."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from easydel_core.errors import UserError
from easydel_core.mesh import constrain, round_up, shards_of
from easydel_like.models.attention import Cache
from easydel_like.models.decoder import CausalLM
from easydel_like.models.model import LanguageModel, precision_for, run_module, without_root
from easydel_like.models.tokens import Tokens

PROMPT_BUCKET = 32  # prompts of similar length share a compilation


@dataclasses.dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or self.temperature < 0 or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise UserError(f"Need max_new_tokens >= 1, temperature >= 0, top_k >= 0 and 0 < top_p <= 1, not {self}.")
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise UserError("top_k and top_p apply to sampling. Set a temperature above 0 too.")

    def choose(self, logits: jax.Array, key: jax.Array) -> jax.Array:
        if not self.temperature:
            return logits.argmax(-1)
        logits /= self.temperature
        if self.top_k or self.top_p < 1:
            ranked = jnp.sort(logits, descending=True)[:, : self.top_k or None]
            shares = jax.nn.softmax(ranked)
            least = jnp.where(shares.cumsum(-1) - shares < self.top_p, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


def generate_ids(
    model: LanguageModel,
    params: Any,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    stop_ids: Collection[int] = (),
    seed: int = 0,
) -> list[list[int]]:
    """Each prompt's continuation, without the stop token that ended it."""
    if not prompts or not all(map(len, prompts)):
        raise UserError("A prompt is empty. Give at least one token.")
    params = without_root(params)
    with jax.set_mesh(model.mesh_of(params)):
        shape = (round_up(len(prompts), shards_of("batch")), round_up(max(map(len, prompts)), PROMPT_BUCKET))
        ids, mask = np.zeros((2, *shape), np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :], mask[row, -len(prompt) :] = prompt, 1
        model.check_input(ids, mask, sampling.max_new_tokens)
        new = _generate(model.module, sampling, tuple(sorted(stop_ids)), params, ids, mask, seed)
    return [row[row >= 0].tolist() for row in np.asarray(new)[: len(prompts)]]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    module: CausalLM,
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    params: Any,
    ids: jax.Array,
    mask: jax.Array,
    seed: jax.Array,
) -> jax.Array:
    """Prompts are padded on the left, so all rows write the same slot of the cache. Ended rows get -1."""
    arch, (rows, start), limit = module.arch, ids.shape, sampling.max_new_tokens
    lengths = mask.sum(1, keepdims=True)

    def predict(tokens: Tokens, cache: Cache, step: jax.Array | int) -> tuple[jax.Array, Cache]:
        # Cached keys cannot be rotated again, so longrope's choice is made once, for the longest answer.
        output = run_module(module, params, tokens._replace(example_length=tokens.ids * 0 + lengths + limit - 1), cache)
        with precision_for(module.dtype):
            logits = output._replace(hidden=output.hidden[:, -1]).logits(arch.logit_soft_cap)
        return sampling.choose(logits, jax.random.fold_in(jax.random.key(seed), step)), output.cache

    def record(step: jax.Array | int, chosen: jax.Array, alive: jax.Array, new: jax.Array) -> tuple[jax.Array, ...]:
        alive &= ~jnp.isin(chosen, jnp.array(stop_ids, jnp.int32))
        return alive, new.at[:, step].set(jnp.where(alive, chosen, -1))

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, last, cache, alive, new = state
        tokens = Tokens(last[:, None], jnp.full((rows, 1), start + step - 1), lengths + step - 1, lengths)
        chosen, cache = predict(tokens, cache, step)
        return step + 1, chosen, cache, *record(step, chosen, alive, new)

    empty = jnp.zeros((arch.layers, rows, start + limit, arch.kv_heads, arch.head_dim), module.dtype)
    empty = constrain(empty, (None, "batch", None, "heads", None))
    chosen, cache = predict(Tokens.of(ids, mask), Cache(empty, empty), 0)
    state: Any = (1, chosen, cache, *record(0, chosen, lengths[:, 0] > 0, jnp.full((rows, limit), -1)))
    new = lax.while_loop(lambda state: (state[0] < limit) & state[3].any(), advance, state)[-1]
    return lax.with_sharding_constraint(new, PartitionSpec())
