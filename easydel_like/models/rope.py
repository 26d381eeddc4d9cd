"""Rotary position embeddings: the frequencies of each scaling type, and the rotation."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError
from easydel_core.mesh import device_kind, pad_axis
from easydel_core.precision import precision_for
from easydel_like.models.tokens import ImageTokens

Fields = Mapping[str, Any]
Frequencies = Float[np.ndarray, " pairs"]
RopeTables = Float[Array, "2 batch length 1 rotated"]
Heads = Float[Array, "batch length heads depth"]
Scale = Float[Array, "..."] | float  # which broadcasts against heads


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary embedding.

    Attributes:
        frequencies: Radians per position, for each pair of features.
        gain: A factor on the rotated features.
        long_frequencies: Those of examples that are longer than `long_after`, if they differ.
        interleaved: Whether a pair is two neighbours. By default they lie half a table apart.
        axes: For each pair, which of a token's three positions turns it: 0, 1 for an image's row,
            or 2 for its column. Empty means that a token has one position.
    """

    frequencies: tuple[float, ...]
    gain: float = 1.0
    long_frequencies: tuple[float, ...] | None = None
    long_after: int = 0
    interleaved: bool = False
    axes: tuple[int, ...] = ()

    def tables(
        self,
        position: Int[Array, "batch length"],
        example_length: Int[Array, "batch length"],
        image: ImageTokens | None = None,
    ) -> RopeTables:
        """Returns each feature's cosine and signed sine."""
        frequencies = self._by_feature(self.frequencies)
        if self.long_frequencies is not None:
            is_long = example_length[..., None] > self.long_after
            frequencies = jnp.where(is_long, self._by_feature(self.long_frequencies), frequencies)
        positions = position[..., None]
        if self.axes and image is not None:
            offsets = jnp.stack([jnp.zeros_like(position), image.row, image.column], axis=-1)
            positions += offsets[..., self._by_feature(self.axes)] - image.lag[..., None]
        angles = (positions * frequencies)[:, :, None]
        features = np.arange(2 * len(self.frequencies))
        signs = np.where(features < _partners(len(features), self.interleaved), -1.0, 1.0)
        return self.gain * jnp.stack([jnp.cos(angles), signs * jnp.sin(angles)])

    def pairs_as(self, other: "Rope") -> bool:
        """Returns whether both turn the same pairs of features, so that only the tables differ."""
        is_as_wide = len(self.frequencies) == len(other.frequencies)
        return is_as_wide and self.interleaved == other.interleaved

    def _by_feature(self, by_pair: tuple[float, ...]) -> Float[Array, " rotated"]:
        return jnp.array(np.repeat(by_pair, 2) if self.interleaved else np.tile(by_pair, 2))


def _partners(rotated: int, interleaved: bool) -> Int[np.ndarray, " rotated"]:
    """Returns the feature with which each one turns."""
    features = np.arange(rotated)
    return features ^ 1 if interleaved else np.roll(features, rotated // 2)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def rotate(x: Heads, tables: RopeTables, scale: Scale, interleaved: bool) -> Heads:
    """Turns the first features of each head in pairs, and multiplies the whole head by `scale`."""
    depth = x.shape[-1]
    cos = pad_axis(tables[0], 3, depth, 1)
    sin = pad_axis(tables[1], 3, depth)
    return (scale * (x * cos + _swapped(x, tables.shape[-1], interleaved) * sin)).astype(x.dtype)


def _swapped(x: Heads, rotated: int, interleaved: bool) -> Heads:
    """Puts each turning feature's partner in its place.

    A matmul does so exactly, and fuses. Slicing off halves would leave a TPU's lanes half empty.
    """
    if device_kind() == "cpu" and not interleaved:
        first, second, rest = jnp.split(x, [rotated // 2, rotated], -1)
        return jnp.concatenate([second, first, jnp.zeros_like(rest)], -1)
    swap = np.pad(np.eye(rotated)[_partners(rotated, interleaved)], (0, x.shape[-1] - rotated))
    with precision_for(x.dtype):
        return x @ jnp.asarray(swap, x.dtype)


def _rotate_forward(
    x: Heads, tables: RopeTables, scale: Scale, interleaved: bool
) -> tuple[Heads, tuple[RopeTables, Scale]]:
    return rotate(x, tables, scale, interleaved), (tables, scale)


def _rotate_back(
    interleaved: bool, saved: tuple[RopeTables, Scale], gradient: Heads
) -> tuple[Heads, None, None]:
    tables, scale = saved
    return rotate(gradient, jnp.stack([tables[0], -tables[1]]), scale, interleaved), None, None


rotate.defvjp(_rotate_forward, _rotate_back)


def make_rope(fields: Fields, head_dim: int, max_positions: int) -> Rope:
    """Returns the RoPE that transformers 5's `rope_parameters` describe."""
    kind = fields["rope_type"]
    if kind not in SCALINGS:
        raise UserError(
            f"The RoPE type {kind!r} is not supported. "
            f"The supported ones are {', '.join(SCALINGS)}."
        )
    share = 1.0 if kind == "proportional" else fields.get("partial_rotary_factor", 1.0)
    rotated = int(head_dim * share)
    # In float32, as in PyTorch: over a long row, the rounding of a frequency is a visible angle.
    exponents = np.arange(0, rotated, 2, dtype=np.float32) / rotated
    base = 1 / np.float32(fields["rope_theta"]) ** exponents
    original = fields.get("original_max_position_embeddings") or max_positions
    given = {name: value for name, value in fields.items() if value is not None}
    derived = {"factor": max_positions / original} if kind in ("yarn", "longrope") else {}
    try:
        return SCALINGS[kind](base, derived | given, original)
    except KeyError as error:
        raise UserError(
            f"RoPE of type {kind!r} needs the field {error}. Add it to the model's config."
        ) from None


def fields_of_layer_type(config: Fields, layer_type: str, theta: float) -> dict[str, Any]:
    """Returns RoPE's settings from a config whose `rope_parameters` go by layer type.

    transformers 4's `rope_scaling` applies to the full layers only. `theta` is the default base.
    """
    given = (config.get("rope_parameters") or {}).get(layer_type) or {}
    fields = {"rope_type": "default", "rope_theta": theta} | given
    if layer_type != "full_attention":
        return fields
    scaling = dict(config.get("rope_scaling") or {})
    if "type" in scaling:
        scaling.setdefault("rope_type", scaling.pop("type"))
    return fields | scaling


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.astype(np.float32).tolist())


def _llama3(base: Frequencies, fields: Fields, original: int) -> Rope:
    low = fields["low_freq_factor"]
    high = fields["high_freq_factor"]
    unscaled = np.clip((original * base / (2 * math.pi) - low) / (high - low), 0, 1)
    return Rope(_floats(base * unscaled + base / fields["factor"] * (1 - unscaled)))


def _yarn(base: Frequencies, fields: Fields, original: int) -> Rope:
    def pair_that_turns(times: float) -> float:
        positions_per_radian = original / (2 * math.pi * times)
        return len(base) * math.log(positions_per_radian) / math.log(fields["rope_theta"])

    def gain(weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(fields["factor"], 1))

    low = pair_that_turns(fields.get("beta_fast") or 32)
    high = pair_that_turns(fields.get("beta_slow") or 1)
    if fields.get("truncate", True):
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, 2 * len(base) - 1)
    scaled = np.clip((np.arange(len(base)) - low) / (high - low or 1e-3), 0, 1)
    weighted = fields.get("mscale") and fields.get("mscale_all_dim")
    default = gain(fields["mscale"]) / gain(fields["mscale_all_dim"]) if weighted else gain()
    frequencies = base * (1 - scaled) + base / fields["factor"] * scaled
    return Rope(_floats(frequencies), fields.get("attention_factor", default))


def _longrope(base: Frequencies, fields: Fields, original: int) -> Rope:
    if not len(fields["short_factor"]) == len(fields["long_factor"]) == len(base):
        raise UserError(f"RoPE's short_factor and long_factor must each have {len(base)} values.")
    default_gain = math.sqrt(1 + math.log(max(fields["factor"], 1)) / math.log(original))
    return Rope(
        frequencies=_floats(base / fields["short_factor"]),
        gain=fields.get("attention_factor", default_gain),
        long_frequencies=_floats(base / fields["long_factor"]),
        long_after=original,
    )


def _proportional(base: Frequencies, fields: Fields, original: int) -> Rope:
    """Pairs features across the whole head, and stops all but the fastest pairs."""
    turning = int(fields.get("partial_rotary_factor", 1.0) * len(base))
    frequencies = np.where(np.arange(len(base)) < turning, base, 0)
    return Rope(_floats(frequencies / fields.get("factor", 1.0)))


SCALINGS: dict[str, Callable[[Frequencies, Fields, int], Rope]] = {
    "default": lambda base, fields, original: Rope(_floats(base)),
    "linear": lambda base, fields, original: Rope(_floats(base / fields["factor"])),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
