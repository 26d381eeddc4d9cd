"""Takes layers out of a stack inside nested loops, without copying it or its gradient.

`lax.scan` can slice only whole arrays, so a loop over a part of a stack has to index it. Autodiff
would then make a stack-sized array of zeros for each layer's gradient, and add them all up. Here a
*gradient proxy* is passed from layer to layer instead. The forward pass never reads it. Its
cotangent is the stack's gradient, into which each layer writes its own part, in place.
"""

import jax
from jax import lax
from jaxtyping import Array, Int, PyTree

Place = Int[Array, ""] | int
Proxies = dict[int, jax.Array]  # by the number of the leaf


def open_proxies(stack: PyTree) -> tuple[PyTree, Proxies]:
    """Returns the stack to index, and a proxy for each of its leaves that needs a gradient."""
    leaves, structure = jax.tree.flatten(stack)
    # A proxy on any other leaf would be saved for the backward pass, once for each layer.
    proxies = {number: leaf for number, leaf in enumerate(leaves) if _is_differentiated(leaf)}
    for number in proxies:
        leaves[number] = lax.stop_gradient(leaves[number])
    return jax.tree.unflatten(structure, leaves), proxies


def take_layer(stack: PyTree, proxies: Proxies, place: Place) -> tuple[PyTree, Proxies]:
    """Returns the layer at `place`, and the proxies to use next. Take each layer once at most."""
    leaves, structure = jax.tree.flatten(stack)
    proxies = dict(proxies)
    pieces = []
    for number, leaf in enumerate(leaves):
        if number in proxies:
            piece, proxies[number] = _take(leaf, proxies[number], place)
        else:
            piece = at_place(leaf, place)
        pieces.append(piece)
    return jax.tree.unflatten(structure, pieces), proxies


def at_place(stack: PyTree, place: Place) -> PyTree:
    """Returns one layer's part of each array."""
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, place, keepdims=False), stack)


def with_layer(stack: PyTree, layer: PyTree, place: Place) -> PyTree:
    """Returns the stack with one layer's part of each array replaced."""
    return jax.tree.map(
        lambda leaf, piece: lax.dynamic_update_index_in_dim(leaf, piece, place, 0), stack, layer
    )


@jax.custom_vjp
def _take(stack: jax.Array, proxy: jax.Array, place: Place) -> tuple[jax.Array, jax.Array]:
    return at_place(stack, place), proxy


def _take_forward(
    stack: jax.Array, proxy: jax.Array, place: Place
) -> tuple[tuple[jax.Array, jax.Array], Place]:
    return (at_place(stack, place), proxy), place


def _take_backward(
    place: Place, cotangents: tuple[jax.Array, jax.Array]
) -> tuple[None, jax.Array, None]:
    d_piece, d_stack = cotangents
    return None, with_layer(d_stack, d_piece, place), None


_take.defvjp(_take_forward, _take_backward)


def _is_differentiated(x: jax.Array) -> bool:
    """Whether a `grad` is tracing `x` right now.

    It says no under a `jit` that is differentiated later. Plain indexing then gives the same
    gradient, at a higher cost.
    """
    calls = []

    @jax.custom_jvp
    def probe(x: jax.Array) -> jax.Array:
        return x

    @probe.defjvp
    def note_call(
        primals: tuple[jax.Array], tangents: tuple[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        calls.append(True)
        return primals[0], tangents[0]

    probe(x)
    return bool(calls)
