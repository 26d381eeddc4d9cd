"""The one vision tower: embedded patches, the decoder's own layers, and a projector."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, PyTree

from easydel_core import noise
from easydel_core.mesh import constrain
from easydel_like.models.block import Block, BlockOutput
from easydel_like.models.declaration import TOWER
from easydel_like.models.indexing import at_place
from easydel_like.models.layer_loop import run_layers
from easydel_like.models.rope import Rope
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.stacks import group_into_stacks
from easydel_like.models.tokens import ImageTokens, Patches, PerToken, Tokens

TAPS = "tower_taps"  # in the decoder's `scope.shared`
WINDOWS = "windows"  # in the tower's


class Seen(NamedTuple):
    """What a batch's images give each token."""

    embeddings: Hidden
    is_image: Bool[Array, "batch length"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tower:
    """The description of a vision tower. A new one inherits from it, with `embed` and `project`.

    Attributes:
        renames: From parts of our module names, which are Llama's, to the checkpoint's.
        stack_module: The module that holds the layers.
        width: The width of its residual stream.
        blocks: A `Block` for each layer. Its attention must be `two_way`.
        depth: The values in a patch.
        merge: How many patches along each side become one token.
        window: The side of a window in tokens, if some layers see only their own.
        taps: The layers whose results are also added after the decoder's first layers, one each.
        patches_in_a_tile: How many see each other, as a rule. Only `plan` reads it.
    """

    renames: ClassVar[Mapping[str, str]] = {}

    stack_module: str
    width: int
    blocks: tuple[Block, ...]
    depth: int
    merge: int
    window: int | None = None
    taps: tuple[int, ...] = ()
    patches_in_a_tile: int = 4096

    def embed(self, scope: Scope, patches: Patches, dtype: DTypeLike) -> Hidden:
        """Returns the first layer's input."""
        raise NotImplementedError

    def project(self, scope: Scope, x: Hidden, width: int) -> Hidden:
        """Turns the last layer's result into an embedding of `width` for each token."""
        raise NotImplementedError

    def project_tap(self, scope: Scope, number: int, x: Hidden, width: int) -> Hidden:
        """Is `project` for the result of the layer `taps[number]`."""
        raise NotImplementedError

    def layers_scope(self, scope: Scope) -> Scope:
        """Returns the scope of the module that holds the layers."""
        return module_at(scope, self.stack_module)

    def by_token(self, x: Hidden) -> jax.Array:
        """Returns [batch, tokens, the patches of a token, width]."""
        return x.reshape(len(x), -1, self.merge**2, x.shape[-1])

    def joined(self, x: Hidden) -> Hidden:
        """Joins the patches of each token into one vector."""
        return x.reshape(len(x), -1, self.merge**2 * x.shape[-1])

    def __call__(self, root: Scope, width: int, dtype: DTypeLike) -> Seen:
        """Reads the batch's images. It leaves what the taps add in `root.shared`."""
        patches, image = root.tokens.patches, root.tokens.image
        assert patches is not None and image is not None
        tokens = _as_tokens(patches, patches.tile, root.tokens.seeds)
        shared = {WINDOWS: _as_tokens(patches, patches.window, None)} if self.window else {}
        scope = dataclasses.replace(
            root.child(TOWER, own_seeds=False), tokens=tokens, shared=shared, _is_generating=False
        )
        x = self.embed(scope, patches, dtype)
        # A tap ends a stretch of layers, which have stacks and loops of their own.
        stretches = np.searchsorted(self.taps, range(len(self.blocks))).tolist()
        stacks = group_into_stacks(self.blocks, stretches)
        tapped = []
        for number, own in itertools.groupby(stacks, lambda x: stretches[x.layer_numbers[0]]):
            x, _, _ = run_layers(self.layers_scope(scope), list(own), x, None)
            if number < len(self.taps):
                tapped.append(_at_slots(self.project_tap(scope, number, x, width), image.slot))
        if tapped:
            root.shared[TAPS] = jnp.stack(tapped)
        return Seen(_at_slots(self.project(scope, x, width), image.slot), image.slot >= 0)

    def with_blank_image(self, tokens: Tokens) -> Tokens:
        """Returns tokens that are all of one blank image, with which the weights are declared."""
        ones = jnp.ones((1, self.merge**2), jnp.int32)
        patches = Patches(jnp.zeros((*ones.shape, self.depth)), *[ones] * 6)
        return tokens._replace(
            image=ImageTokens(*[jnp.zeros_like(tokens.ids)] * 5), patches=patches
        )


@dataclasses.dataclass(frozen=True)
class TappedBlock(Block):
    """A decoder's layer, after which any of the tower's taps that has its number is added."""

    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> BlockOutput:
        x, cache, load = super().__call__(scope, x, cache)
        if (taps := scope.shared.get(TAPS)) is not None:
            own = at_place(taps, jnp.minimum(scope.layer_number, len(taps) - 1))
            x += jnp.where(scope.layer_number < len(taps), own, 0)
        return BlockOutput(x, cache, load)


def module_at(scope: Scope, name: str) -> Scope:
    """Returns the scope of the module with a dotted name."""
    for part in name.split("."):
        scope = scope.child(part, own_seeds=False)
    return scope


def convolved(scope: Scope, pixels: Hidden, shape: tuple[int, ...], *, bias: bool) -> Hidden:
    """Applies a convolution whose stride is its size. `shape` is its stored one, outputs first."""
    kernel = scope.weight("weight", shape).astype(pixels.dtype)
    x = pixels @ kernel.reshape(shape[0], -1).T
    return x + scope.bias("", shape[0]).astype(x.dtype) if bias else x


def axial_rope(head_dim: int, theta: float, axes: tuple[int, int]) -> Rope:
    """Returns a RoPE whose frequencies serve once for each of two axes."""
    half = head_dim // 2
    exponents = np.arange(0, half, 2, dtype=np.float32) / half
    frequencies = (1 / np.float32(theta) ** exponents).tolist()
    each = tuple(axis for axis in axes for _ in frequencies)
    return Rope((*frequencies, *frequencies), axes=each)


def _as_tokens(patches: Patches, segments: PerToken, text_seeds: PerToken | None) -> Tokens:
    """Describes patches as tokens that see all of their segment, and stand at their place in it."""
    tokens = Tokens.of(segments, segments)
    ahead = jnp.maximum(tokens.example_length - 1 - tokens.position, 0)
    image = ImageTokens(tokens.index, ahead, tokens.position, patches.row, patches.column)
    seeds = None
    if text_seeds is not None:
        seeds = noise.fold(text_seeds.reshape(len(segments), -1)[:, :1], tokens.index)
    return tokens._replace(image=image, seeds=seeds)


def _at_slots(results: Hidden, slot: PerToken) -> Hidden:
    """Returns each token's result, and zeros for text. A token's lie in its own data shard."""
    own = slot.reshape(len(results), -1, 1)
    taken = jnp.where(own >= 0, jnp.take_along_axis(results, jnp.maximum(own, 0), axis=1), 0)
    return constrain(taken.reshape(*slot.shape, -1), ("batch", "length", None))
