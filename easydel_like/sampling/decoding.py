"""Generation with a KV cache. It is for checking a result, not for serving."""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree

from easydel_core.errors import UserError
from easydel_core.mesh import round_up, shards_of
from easydel_like.models.decoder import CausalLM
from easydel_like.models.layer_loop import Cache
from easydel_like.models.model import LanguageModel, precision_for, run_module, without_root
from easydel_like.models.tokens import Tokens

PROMPT_BUCKET = 32  # prompts of similar length share a compilation


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How each next token is chosen. A temperature of 0 is greedy."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def __post_init__(self) -> None:
        is_negative = self.temperature < 0 or self.top_k < 0
        if self.max_new_tokens < 1 or is_negative or not 0 < self.top_p <= 1:
            raise UserError(
                "Need max_new_tokens >= 1, temperature >= 0, top_k >= 0 and 0 < top_p <= 1, "
                f"not {self}."
            )
        if not self.temperature and (self.top_k or self.top_p < 1):
            raise UserError("top_k and top_p apply to sampling. Set a temperature above 0 too.")

    def choose(
        self, logits: Float[Array, "batch vocabulary"], key: jax.Array
    ) -> Int[Array, " batch"]:
        """Returns each row's next token."""
        if not self.temperature:
            return logits.argmax(-1)
        logits /= self.temperature
        if self.top_k or self.top_p < 1:
            ranked = jnp.sort(logits, descending=True)[:, : self.top_k or None]
            shares = jax.nn.softmax(ranked)
            is_in_nucleus = shares.cumsum(-1) - shares < self.top_p
            least = jnp.where(is_in_nucleus, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


def refuse_reward_model(model: LanguageModel) -> None:
    if model.config.is_reward_model:
        raise UserError(
            "This is a reward model, which scores texts and cannot write any. Its README.md shows "
            "how to get a score."
        )


def generate_ids(
    model: LanguageModel,
    params: PyTree,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    stop_ids: Collection[int] = (),
    seed: int = 0,
) -> list[list[int]]:
    """Returns each prompt's continuation, without the stop token that ended it."""
    refuse_reward_model(model)
    if not prompts or not all(map(len, prompts)):
        raise UserError("A prompt is empty. Give at least one token.")
    params = without_root(params)
    with jax.set_mesh(model.mesh_of(params)):
        rows = round_up(len(prompts), shards_of("batch"))
        length = round_up(max(map(len, prompts)), PROMPT_BUCKET)
        ids = np.zeros((rows, length), np.int32)
        mask = np.zeros((rows, length), np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, -len(prompt) :] = prompt
            mask[row, -len(prompt) :] = 1
        model.check_input(ids, mask, sampling.max_new_tokens)
        new = _generate(model.module, sampling, tuple(sorted(stop_ids)), params, ids, mask, seed)
    return [row[row >= 0].tolist() for row in np.asarray(new)[: len(prompts)]]


class _Decoding(NamedTuple):
    """The state of the decoding loop."""

    step: Int[Array, ""] | int  # how many tokens each row has chosen
    last: Int[Array, " batch"]
    cache: Cache
    alive: Bool[Array, " batch"]
    new: Int[Array, "batch max_new_tokens"]  # -1 once a row has ended


@partial(jax.jit, static_argnums=(0, 1, 2))
def _generate(
    module: CausalLM,
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    params: PyTree,
    ids: Int[Array, "batch length"],
    mask: Int[Array, "batch length"],
    seed: Int[Array, ""],
) -> Int[Array, "batch max_new_tokens"]:
    """Continues prompts that are padded on the left, so all rows write one slot of the cache."""
    rows, start = ids.shape
    limit = sampling.max_new_tokens
    lengths = mask.sum(1, keepdims=True)

    def advance(state: _Decoding, tokens: Tokens) -> _Decoding:
        # Cached keys cannot be rotated again, so longrope chooses once, for the longest answer.
        longest = jnp.broadcast_to(lengths + limit - 1, tokens.ids.shape)
        output = run_module(module, params, tokens._replace(example_length=longest), state.cache)
        with precision_for(module.dtype):
            logits = output._replace(hidden=output.hidden[:, -1]).logits(module.arch.logit_soft_cap)
        chosen = sampling.choose(logits, jax.random.fold_in(jax.random.key(seed), state.step))
        alive = state.alive & ~jnp.isin(chosen, jnp.array(stop_ids, jnp.int32))
        new = state.new.at[:, state.step].set(jnp.where(alive, chosen, -1))
        assert output.cache is not None
        return _Decoding(state.step + 1, chosen, output.cache, alive, new)

    def decode(state: _Decoding) -> _Decoding:
        tokens = Tokens(
            ids=state.last[:, None],
            index=jnp.full((rows, 1), start + state.step - 1),
            position=lengths + state.step - 1,
            example_length=lengths,
        )
        return advance(state, tokens)

    state = _Decoding(
        step=0,
        last=ids[:, -1],
        cache=module.init_cache(rows, start + limit),
        alive=lengths[:, 0] > 0,
        new=jnp.full((rows, limit), -1),
    )
    state = advance(state, Tokens.of(ids, mask))
    state = lax.while_loop(lambda state: (state.step < limit) & state.alive.any(), decode, state)
    return lax.with_sharding_constraint(state.new, PartitionSpec())
