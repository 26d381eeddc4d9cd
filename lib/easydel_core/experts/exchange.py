"""Expert parallelism: tokens travel to the devices that hold their experts, and results come back.

An all-to-all needs a fixed shape, but routing is data. So tokens travel in rounds. In a round each
device sends each other one a fixed number of rows, a little more than even routing needs. Rounds
go on until every token is served, so none is dropped, and uneven routing costs time but no memory.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int, PyTree

from easydel_core.experts.rows import Compute, ExpertRows, Matrices
from easydel_core.experts.slots import Slots, collect, spread
from easydel_core.mesh import round_up
from easydel_core.precision import precision_for

SPARE_CAPACITY = 1.25  # of a round, over what even routing needs
ROW_MULTIPLE = 16  # of bfloat16 rows in a TPU's vector register
# Forward, the inputs and the results. Backward, the inputs again and the gradients of both.
TRIPS = 5

Tokens = Float[Array, "tokens width"]


class Inputs(NamedTuple):
    """What the result depends on smoothly, on one device."""

    x: Tokens
    shares: Float[Array, " choices"]
    weights: Mapping[str, Matrices]  # of this device's experts


class _Queue(NamedTuple):
    """One device's choices, sorted by the device that they go to."""

    choices: Int[Array, " choices"]
    order: Slots
    starts: Int[Array, " devices"]  # in that order
    counts: Int[Array, " devices"]


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Runs experts that lie along some mesh axes. Call it inside a `shard_map`.

    Attributes:
      axes: The mesh axes over which the experts are split.
      own_experts: How many each device has.
      compute: Applies them to their rows.
      pallas: Whether it uses the Pallas kernel.
    """

    axes: tuple[str, ...]
    own_experts: int
    compute: Compute
    pallas: bool

    def __call__(self, inputs: Inputs, choices: Int[Array, " choices"]) -> Tokens:
        """Returns each token's weighted sum. A choice past the last expert is left out."""
        destinations = choices // self.own_experts
        devices = jnp.arange(lax.axis_size(self.axes))
        counts = (destinations[:, None] == devices).sum(0, dtype=jnp.int32)
        queue = _Queue(choices, Slots.sorted_by(destinations), jnp.cumsum(counts) - counts, counts)
        return _all_rounds(self, inputs, queue)

    def capacity(self, queue: _Queue) -> int:
        """Returns the rows that one device sends another in a round."""
        even = len(queue.choices) / len(queue.counts)
        return round_up(math.ceil(SPARE_CAPACITY * even), ROW_MULTIPLE)

    def add_rounds(self, queue: _Queue, function: Callable[[Array], PyTree]) -> PyTree:
        """Adds up `function(number)` over the rounds that the busiest pair of devices needs."""
        rounds = -(-lax.pmax(queue.counts.max(), self.axes) // self.capacity(queue))
        function = jax.jit(function)  # so that it is traced once

        def add(number: Int[Array, ""], total: PyTree) -> PyTree:
            return jax.tree.map(jnp.add, total, function(number))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rounds))
        return lax.fori_loop(jnp.zeros_like(rounds), rounds, add, zeros)

    def one_round(self, inputs: Inputs, queue: _Queue, number: Int[Array, ""]) -> Tokens:
        """Returns what the choices of one round add to each token's result."""
        capacity = self.capacity(queue)
        in_line = number * capacity + jnp.arange(capacity)
        is_filled = (in_line < queue.counts[:, None]).ravel()
        sent = queue.order.source[(queue.starts[:, None] + in_line).ravel()]

        destinations = queue.choices // self.own_experts
        place = queue.order.of_copy - queue.starts[destinations] - number * capacity
        is_placed = (place >= 0) & (place < capacity) & (destinations < len(queue.counts))
        slots = Slots(sent, jnp.where(is_placed, destinations * capacity + place, 0), is_placed)
        token_slots = slots.of_tokens(len(inputs.x))

        experts = jnp.where(is_filled, queue.choices[sent] % self.own_experts, self.own_experts)
        shares = jnp.where(is_filled, spread(inputs.shares, slots), 0)
        x, shares, experts = self._swap((spread(inputs.x, token_slots), shares, experts))

        by_expert = Slots.sorted_by(experts)
        rows = ExpertRows(
            inputs=spread(x, by_expert),
            shares=spread(shares, by_expert),
            experts=experts[by_expert.source],
            count=self.own_experts,
            pallas=self.pallas,
        )
        results = spread(self.compute(rows, inputs.weights), by_expert.reversed())
        return collect(self._swap(results), token_slots)

    def _swap(self, rows: PyTree) -> PyTree:
        """Sends each device its part of the rows, and returns the parts that they sent."""
        return lax.all_to_all(rows, self.axes, split_axis=0, concat_axis=0, tiled=True)


# Autodiff cannot reverse a loop of unknown length, so the backward pass is a loop of its own.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _all_rounds(exchange: Exchange, inputs: Inputs, queue: _Queue) -> Tokens:
    with precision_for(inputs.x.dtype):
        return exchange.add_rounds(queue, partial(exchange.one_round, inputs, queue))


class _Saved(NamedTuple):
    """The inputs as two trees with None in each other's places, and the queue."""

    differentiated: Inputs
    frozen: Inputs
    queue: _Queue


def _forward(exchange: Exchange, inputs: Inputs, queue: _Queue) -> tuple[Tokens, _Saved]:
    saved = _Saved(
        differentiated=jax.tree.map(lambda x: x.value if x.perturbed else None, inputs),
        frozen=jax.tree.map(lambda x: None if x.perturbed else x.value, inputs),
        queue=custom_vjp_primal_tree_values(queue),
    )
    return _all_rounds(exchange, custom_vjp_primal_tree_values(inputs), saved.queue), saved


def _backward(exchange: Exchange, saved: _Saved, d_y: Tokens) -> tuple[Inputs, None]:
    def one_round(number: Int[Array, ""], differentiated: Inputs) -> Tokens:
        inputs = jax.tree.map(
            lambda x, frozen: frozen if x is None else x,
            differentiated,
            saved.frozen,
            is_leaf=lambda x: x is None,
        )
        return exchange.one_round(inputs, saved.queue, number)

    def gradients(number: Int[Array, ""]) -> Inputs:
        _, pullback = jax.vjp(partial(one_round, number), saved.differentiated)
        return pullback(d_y)[0]

    with precision_for(d_y.dtype):
        return exchange.add_rounds(saved.queue, gradients), None


_all_rounds.defvjp(_forward, _backward, symbolic_zeros=True)
