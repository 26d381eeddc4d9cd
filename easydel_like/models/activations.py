"""Activation functions, by the names that Hugging Face configs use."""

from collections.abc import Callable
from functools import partial

import jax

from easydel_core.errors import UserError

Activation = Callable[[jax.Array], jax.Array]

_tanh_gelu = partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Activation] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
}


def activation_named(name: str) -> Activation:
    """Returns the function, or refuses a name that is not known."""
    if name not in ACTIVATIONS:
        raise UserError(
            f"The activation (hidden_act) {name!r} is not supported. "
            f"Known: {', '.join(ACTIVATIONS)}."
        )
    return ACTIVATIONS[name]
