"""The sampler's two compiled programs: reading prompts into rows of the cache, and decoding."""

import dataclasses
from functools import cached_property, lru_cache, partial
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from easydel_core.kernels.common import capped
from easydel_core.lora import LoraWeight, Tree
from easydel_core.mesh import constrain
from easydel_core.precision import precision_for
from easydel_core.stationary import stationary_matmul
from easydel_like.models.cache import Cache
from easydel_like.models.decoder import CausalLM, Output
from easydel_like.models.model import run_module
from easydel_like.models.tokens import ImageTokens, Patches, Tokens
from easydel_like.runtime.chips import compiler_options
from easydel_like.sampling import cpu_weights
from easydel_like.sampling.choosing import Logits, Sampling, choose

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


class Rows(NamedTuple, Generic[AnyArray]):
    """The sequences that are being written, one in each row of the cache.

    The cache holds all of a row's tokens but its last, which the next step reads.
    """

    ids: AnyArray  # [rows, capacity]: a prompt, and then its answer so far
    log_probs: AnyArray  # [rows, capacity], of the answer's tokens
    length: AnyArray  # [rows]
    limit: AnyArray  # [rows]: the length at which the answer is cut off
    alive: AnyArray  # [rows]: whether it goes on
    keys: AnyArray  # [rows, 2]: the data of the sample's random key
    lag: AnyArray  # [rows]: how far its prompt's images have set three-axis positions back
    # [rows], with tools: the length up to which `ids` is given, and is read a token a step
    given: AnyArray | None = None


def empty_rows(rows: int, capacity: int, has_turns: bool = False) -> Rows[np.ndarray]:
    return Rows(
        ids=np.zeros((rows, capacity), np.int32),
        log_probs=np.zeros((rows, capacity), np.float32),
        length=np.ones(rows, np.int32),
        limit=np.ones(rows, np.int32),
        alive=np.zeros(rows, bool),
        keys=np.zeros((rows, 2), np.uint32),
        lag=np.zeros(rows, np.int32),
        given=np.zeros(rows, np.int32) if has_turns else None,
    )


class Prompts(NamedTuple):
    """Prompts to prefill, without their last tokens."""

    ids: np.ndarray  # [prompts, length], padded on the left
    mask: np.ndarray  # [prompts, length], 0 on padding
    limit: np.ndarray  # [prompts], as in `Rows`
    sources: np.ndarray  # [rows]: which prompt each row of the cache takes, or -1
    image: ImageTokens | None = None
    patches: Patches | None = None

    @classmethod
    def empty(cls, prompts: int, length: int, rows: int) -> "Prompts":
        ids = np.zeros((prompts, length), np.int32)
        return cls(ids, ids.copy(), np.ones(prompts, np.int32), np.full(rows, -1, np.int32))


class Until(NamedTuple):
    """When decoding returns to the host: at whichever comes first."""

    steps: np.int32
    free_rows: np.int32


class _Decoding(NamedTuple):
    cache: Cache
    rows: Rows[jax.Array]
    seen: Bool[Array, "rows vocabulary"] | None  # for the repetition penalty
    steps: Int[Array, ""] | int


@dataclasses.dataclass(frozen=True)
class Programs:
    """The programs for one model and one size of cache. Call them under `jax.set_mesh(mesh)`."""

    module: CausalLM
    mesh: Mesh
    rows: int
    capacity: int
    sampling: Sampling
    stop_ids: tuple[int, ...]
    copies_weights: bool = False  # whether `decode` starts with `cpu_weights.by_layer`

    @cached_property
    def empty_cache(self) -> jax.stages.Compiled:
        return jax.jit(partial(self.module.init_cache, self.rows, self.capacity)).lower().compile()

    @cached_property
    def abstract_cache(self) -> Cache:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self.empty_cache.out_info,
            self.empty_cache.output_shardings,
        )

    @cached_property
    def prefill(self) -> jax.stages.Wrapped:
        """`(params, cache, prompts)` gives the cache, which it takes over."""
        return jax.jit(
            self._prefill,
            donate_argnums=1,
            out_shardings=self.empty_cache.output_shardings,
            compiler_options=compiler_options(self.mesh),
        )

    @cached_property
    def decode(self) -> jax.stages.Wrapped:
        """`(params, cache, rows, until)` gives the cache, which it takes over, and the rows."""
        replicated = NamedSharding(self.mesh, PartitionSpec())
        return jax.jit(
            self._decode,
            donate_argnums=1,
            out_shardings=(self.empty_cache.output_shardings, replicated),
            compiler_options=compiler_options(self.mesh),
        )

    def _prefill(self, params: Tree, cache: Cache, prompts: Prompts) -> Cache | None:
        ids, mask, limit, sources = map(jnp.asarray, prompts[:4])
        tokens = Tokens.of(ids, mask)._replace(example_length=_rope_length(limit) * mask)
        image, patches = jax.tree.map(jnp.asarray, (prompts.image, prompts.patches))
        tokens = tokens._replace(image=image, patches=patches)
        filling = dataclasses.replace(cache, sources=sources)
        return run_module(self.module, params, tokens, filling).cache

    def _decode(
        self, params: Tree, cache: Cache, rows: Rows[jax.Array], until: Until
    ) -> tuple[Cache, Rows[jax.Array]]:
        def goes_on(state: _Decoding) -> Bool[Array, ""]:
            return (state.steps < until.steps) & ((~state.rows.alive).sum() < until.free_rows)

        if self.copies_weights:
            params = cpu_weights.by_layer(self.module, params)
        step = partial(self._step, _with_whole_adapters(params, self.module.dtype))
        state = lax.while_loop(goes_on, step, _Decoding(cache, rows, self._seen(rows), 0))
        return state.cache, state.rows

    def _seen(self, rows: Rows[jax.Array]) -> Bool[Array, "rows vocabulary"] | None:
        if self.sampling.repetition_penalty == 1:
            return None
        vocabulary = self.module.arch.vocab_size
        ids = jnp.where(jnp.arange(self.capacity) < rows.length[:, None], rows.ids, vocabulary)
        seen = jnp.zeros((self.rows, vocabulary), bool)
        seen = seen.at[jnp.arange(self.rows)[:, None], ids].set(True, mode="drop")
        return constrain(seen, ("batch", None))

    def _step(self, params: Tree, state: _Decoding) -> _Decoding:
        """Reads each row's last token, and chooses its next."""
        rows = state.rows
        position = rows.length[:, None] - 1
        tokens = Tokens(
            ids=jnp.take_along_axis(rows.ids, position, axis=1),
            index=position,
            position=position,
            example_length=_rope_length(rows.limit) * rows.alive[:, None],
        )
        if self.module.arch.tower:
            zeros = jnp.zeros_like(position)
            image = ImageTokens(zeros - 1, zeros, rows.lag[:, None], zeros, zeros)
            tokens = tokens._replace(image=image)
        paused = None if rows.given is None else ~rows.alive
        cache = dataclasses.replace(state.cache, paused=paused)
        output = run_module(self.module, params, tokens, cache)
        keys = jax.random.wrap_key_data(rows.keys, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(keys, rows.length)
        choice = choose(self.sampling, self._logits(output), state.seen, keys)
        chosen, log_probs = (constrain(part, (None,)) for part in choice)

        is_next = (jnp.arange(self.capacity) == rows.length[:, None]) & rows.alive[:, None]
        length = rows.length + rows.alive
        has_stopped = jnp.isin(chosen, jnp.array(self.stop_ids, jnp.int32))
        if rows.given is not None:
            is_given = rows.length < rows.given
            following = jnp.take_along_axis(rows.ids, position + 1, axis=1, mode="clip")[:, 0]
            chosen = jnp.where(is_given, following, chosen)
            log_probs = jnp.where(is_given, 0, log_probs)
            has_stopped &= ~is_given
        rows = rows._replace(
            ids=jnp.where(is_next, chosen[:, None], rows.ids),
            log_probs=jnp.where(is_next, log_probs[:, None], rows.log_probs),
            length=length,
            alive=rows.alive & ~has_stopped & (length < rows.limit),
        )
        seen = state.seen
        if seen is not None:
            seen |= jax.nn.one_hot(chosen, seen.shape[1], dtype=bool)
        assert output.cache is not None
        return _Decoding(output.cache, rows, seen, state.steps + 1)

    def _logits(self, output: Output) -> Logits:
        arch = self.module.arch
        axes = ("table", None) if arch.tied else ("embed", "vocab")
        with precision_for(self.module.dtype):
            if self.copies_weights and arch.tied:
                logits = cpu_weights.tied_logits(output.hidden[:, 0], output.head)
            else:
                head = output.head.T.astype(output.hidden.dtype)
                logits = stationary_matmul(output.hidden, head, axes)[:, 0]
        return capped(constrain(logits, ("batch", None)), arch.logit_soft_cap)


@lru_cache(maxsize=4)
def reused(programs: Programs) -> Programs:
    """Returns an equal object from an earlier call, with what it has compiled, or else this one."""
    return programs


def _rope_length(limit: Int[Array, " rows"]) -> Int[Array, "rows 1"]:
    """Cached keys cannot be rotated again, so longrope chooses once, for the longest answer."""
    return limit[:, None] - 1


def _with_whole_adapters(params: Tree, dtype: DTypeLike) -> Tree:
    """Gathers and casts the layers' adapters once for all steps. Those of experts are too large."""

    def whole(factor: Float[Array, "layers inputs outputs"]) -> jax.Array:
        return constrain(factor.astype(dtype), (None, None, None))

    def gathered(leaf: Tree) -> Tree:
        if not isinstance(leaf, LoraWeight) or leaf.b.ndim != 3:
            return leaf
        b = whole(leaf.scale[:, None, None] * leaf.b)
        scale = (leaf.scale != 0).astype(leaf.scale.dtype)  # 0 also turns DoRA off in a layer
        return dataclasses.replace(leaf, a=whole(leaf.a), b=b, scale=scale)

    return jax.tree.map(gathered, params, is_leaf=lambda node: isinstance(node, LoraWeight))
