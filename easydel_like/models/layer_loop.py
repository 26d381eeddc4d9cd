"""Runs the layers in loops, so that compile time does not grow with depth."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int, PyTree

from easydel_core.errors import UserError
from easydel_core.experts import RouterLoad
from easydel_core.master import cast_masters
from easydel_core.mesh import constrain
from easydel_like.models.block import BlockOutput
from easydel_like.models.cache import (
    Cache,
    CacheGroup,
    cache_groups,
    closed_at,
    opened_at,
    with_prompts,
)
from easydel_like.models.execution import LAYER_INPUT
from easydel_like.models.indexing import Place, Proxies, at_place, open_proxies, take_layer
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.stacks import Repeat, Schedule, Stack, layers_in, schedule_of

Shared = dict[str, PyTree]


def run_layers(
    scope: Scope, stacks: Sequence[Stack], x: Hidden, cache: Cache | None
) -> BlockOutput:
    """Runs all layers in order. `scope` is the module that holds the stacks.

    Returns:
        The residual stream, the cache if one was given, and the load of each layer that has a
        router, as [layers, experts].
    """
    if cache is None:
        runners = {stack.name: _StackRunner(scope, stack) for stack in stacks}
    else:
        groups = cache_groups(stacks, cache.capacity, x.shape[-1])
        runners = {group.layers.name: _CachingRunner(scope, group, cache) for group in groups}
    if scope._declared is not None:
        shared = scope.shared
        for runner in runners.values():
            _, written = runner.run_layer(at_place(runner.layers, 0), x, None, shared)
            shared = shared | written
        return BlockOutput(x, None, None)

    caches = dict.fromkeys(runners) if cache is None else cache.layers
    proxies = {name: runner.proxies for name, runner in runners.items()}
    state = _State(x, scope.shared, caches, proxies)
    schedule = schedule_of([runner.stack for runner in runners.values()])
    state, load = _Loops(runners).run(schedule, state, dict.fromkeys(runners, 0))
    return BlockOutput(state.x, cache and Cache(state.caches, cache.capacity), load)


class _Layer(NamedTuple):
    """What one layer of a stack has to itself. With a leading axis, what all of them have."""

    params: PyTree
    number: Int[Array, "*layers"]
    variant: Int[Array, "*layers"]  # which of the stack's distinct mixers it has


class _State(NamedTuple):
    """What passes from one layer to the next."""

    x: Hidden
    shared: Shared
    caches: dict[str, PyTree]
    proxies: dict[str, Proxies]

    def only(self, stacks: Sequence[str], shared: Sequence[str]) -> "_State":
        """Returns the part that belongs to some stacks and some shared values."""
        return _State(
            self.x,
            {name: self.shared[name] for name in shared},
            {name: self.caches[name] for name in stacks},
            {name: self.proxies[name] for name in stacks},
        )

    def updated(self, part: "_State") -> "_State":
        return _State(
            part.x,
            self.shared | part.shared,
            self.caches | part.caches,
            self.proxies | part.proxies,
        )


class _StackRunner:
    """Runs layers of one stack. It is made outside all loops."""

    def __init__(self, model: Scope, stack: Stack, weights_name: str | None = None) -> None:
        self.stack = stack
        self._scope = dataclasses.replace(
            model.child(weights_name or stack.name, stored_as="layers.{layer}", own_seeds=False),
            _layer_numbers=stack.layer_numbers,
        )
        mixer = stack.block.mixer
        own_mixers = [block.mixer for block in stack.own_blocks]
        variants = list(dict.fromkeys(own_mixers))
        self._values = [
            mixer.values(own, model.tokens) if mixer and own else None for own in variants
        ]
        self.layers = _Layer(
            params=self._scope._params,
            number=jnp.array(stack.layer_numbers),
            variant=jnp.array([variants.index(own) for own in own_mixers]),
        )
        self._indexed_layers, self.proxies = open_proxies(self.layers)

    def run_layer(
        self, layer: _Layer, x: Hidden, cache: PyTree, shared: Shared
    ) -> tuple[BlockOutput, Shared]:
        """Returns the layer's output, and the shared values that it set."""
        block = self.stack.block
        values = self._values[0]
        if len(self._values) > 1:
            values = jax.tree.map(lambda *cases: lax.select_n(layer.variant, *cases), *self._values)
        scope = dataclasses.replace(
            self._scope,
            tokens=self._scope.tokens.fold(layer.number),
            layer_number=layer.number,
            values=values,
            shared=dict(shared),
            _params=cast_masters(layer.params),
        )
        x = constrain(checkpoint_name(x, LAYER_INPUT), ("batch", "length", None))
        output = block(scope, x, cache)
        written = {name: new for name, new in scope.shared.items() if new is not shared.get(name)}
        if written.keys() != set(block.shares):
            raise UserError(
                f"Layer {self.stack.layer_numbers[0]} sets {sorted(written)} in scope.shared, but "
                f"its `shares` lists {sorted(block.shares)}. Make the two agree."
            )
        return output, written

    def run_next(
        self, state: _State, place: Place, *, is_whole_loop_body: bool
    ) -> tuple[_State, RouterLoad | None]:
        """Runs the layer at `place`."""
        name = self.stack.name

        # The weights are taken inside the checkpoint, or a copy of each layer's would be saved.
        def step(
            x: Hidden, shared: Shared, proxies: Proxies, place: Place
        ) -> tuple[BlockOutput, Shared, Proxies]:
            layer, proxies = take_layer(self._indexed_layers, proxies, place)
            return *self.run_layer(layer, x, None, shared), proxies

        # Unless a loop parts them, XLA could merge the recomputation with the forward pass, or run
        # several layers' at once.
        step = self._recomputed(step, prevent_cse=not is_whole_loop_body)
        output, written, proxies = step(state.x, state.shared, state.proxies[name], place)
        return state.updated(_State(output.x, written, {}, {name: proxies})), output.load

    def can_run_all(self, times: int) -> bool:
        """Whether `run_all` can stand for a loop of so many turns over this stack alone."""
        return times == len(self.stack.layer_numbers) and not self.stack.block.shares

    def run_all(self, state: _State) -> tuple[_State, RouterLoad | None]:
        """Runs all of the stack's layers in a row. A plain scan can slice them."""

        def step(x: Hidden, layer: _Layer) -> tuple[Hidden, RouterLoad | None]:
            output, _ = self.run_layer(layer, x, None, state.shared)
            return output.x, output.load

        x, load = lax.scan(self._recomputed(step, prevent_cse=False), state.x, self.layers)
        return state._replace(x=x), load

    def _recomputed(
        self, step: Callable[..., PyTree], *, prevent_cse: bool
    ) -> Callable[..., PyTree]:
        policy = self._scope.execution.recomputation_policy
        return jax.checkpoint(step, policy=policy, prevent_cse=prevent_cse)


class _CachingRunner(_StackRunner):
    """Runs layers in generation. The loops carry their caches, and so change them in place."""

    def __init__(self, model: Scope, group: CacheGroup, cache: Cache) -> None:
        super().__init__(model, group.layers, group.stack_name)
        self._group = group
        self._cache = cache

    def can_run_all(self, times: int) -> bool:
        return False

    def run_next(
        self, state: _State, place: Place, *, is_whole_loop_body: bool
    ) -> tuple[_State, None]:
        name = self.stack.name
        params = at_place(self.layers.params, jnp.array(self._group.places)[place])
        layer = at_place(self.layers._replace(params=None), place)._replace(params=params)
        caches = state.caches[name]
        if self._cache.sources is None:
            output, written = self.run_layer(layer, state.x, opened_at(caches, place), state.shared)
            caches = closed_at(caches, output.cache, place, self._cache.paused)
        else:
            prompts, _, width = state.x.shape
            empty = self._group.empty_layer(prompts, self._cache.capacity, width, state.x.dtype)
            output, written = self.run_layer(layer, state.x, empty, state.shared)
            caches = with_prompts(caches, output.cache, self._cache.sources, place)
        return state.updated(_State(output.x, written, {name: caches}, {})), None


@dataclasses.dataclass(frozen=True)
class _Loops:
    """Follows a schedule. `places` says where each stack's next layer lies."""

    runners: Mapping[str, _StackRunner]

    def run(
        self, schedule: Schedule, state: _State, places: Mapping[str, Place], in_loop: bool = False
    ) -> tuple[_State, RouterLoad | None]:
        loads = []
        for step in schedule:
            if isinstance(step, Repeat):
                state, load = self._repeat(step, state, places)
            else:
                is_alone = in_loop and len(schedule) == 1
                runner = self.runners[step]
                state, load = runner.run_next(state, places[step], is_whole_loop_body=is_alone)
            places = _advanced(places, (step,), 1)
            if load is not None:
                loads.append(load)
        return state, RouterLoad.joined(loads) if loads else None

    def _repeat(
        self, repeat: Repeat, state: _State, places: Mapping[str, Place]
    ) -> tuple[_State, RouterLoad | None]:
        stacks = list(layers_in(repeat.body))
        written = [name for stack in stacks for name in self.runners[stack].stack.block.shares]
        if len(stacks) == 1 and self.runners[stacks[0]].can_run_all(repeat.times):
            return self.runners[stacks[0]].run_all(state)

        if not state.shared.keys() >= set(written):
            # A loop's carry needs its shapes from the start.
            after, _ = jax.eval_shape(lambda: self.run(repeat.body, state, places))
            blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), after.shared)
            state = state._replace(shared=blank | state.shared)

        # Only what the loop changes is carried, since a carry is saved for every turn.
        def turn(carry: _State, number: Int[Array, ""]) -> tuple[_State, RouterLoad | None]:
            own_places = _advanced(places, repeat.body, number)
            after, load = self.run(repeat.body, state.updated(carry), own_places, in_loop=True)
            return after.only(stacks, written), load

        carry, load = lax.scan(turn, state.only(stacks, written), jnp.arange(repeat.times))
        return state.updated(carry), load


def _advanced(places: Mapping[str, Place], schedule: Schedule, times: Place) -> dict[str, Place]:
    """Returns the places after a schedule has run so many times."""
    moved = {name: places[name] + times * count for name, count in layers_in(schedule).items()}
    return {**places, **moved}
