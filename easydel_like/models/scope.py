"""What a part of the decoder runs in: its weights, its tokens and its place in the model."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, Int, PyTree

from easydel_core import noise
from easydel_core.errors import UserError
from easydel_core.mesh import Axes, constrain
from easydel_core.projection import linears
from easydel_core.stationary import moves_less_than_weights
from easydel_like.models.declaration import Parameter, Role
from easydel_like.models.execution import Execution
from easydel_like.models.tokens import Tokens

Hidden = Float[Array, "batch length width"]
WEIGHT_AXES = ("embed", "heads", "mlp", "experts", "vocab", "table")


@dataclasses.dataclass(frozen=True)
class Scope:
    """One module's view of the model. Mixers, feed-forwards and norms are handed one.

    Asking for a weight also declares it. The decoder is traced once without values to collect the
    declarations, and loading, sharding, adapters and export all follow from them.

    Attributes:
        tokens: The batch. `tokens.position` is 0 where an example starts.
        execution: The settings that choose kernels.
        layer_number: The layer's number in the model, from 0, as a traced integer.
        values: What the layer's mixer returned from `Mixer.values`.
        shared: Values that layers leave for later ones, by name. See `Mixer.shares`.

    Example:
        >>> def gated(scope, x):
        ...     gate = scope.linear("gate_proj", x, x.shape[-1])
        ...     gain = scope.weight("gain", x.shape[-1:], init=jax.nn.initializers.ones)
        ...     return x * jax.nn.sigmoid(gate) * gain
    """

    tokens: Tokens
    execution: Execution
    layer_number: Int[Array, ""] | int = 0
    values: PyTree = None
    shared: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    _params: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # this module's subtree
    _declared: dict[str, Parameter] | None = None  # filled in while there are no values
    _init_std: float = 0.02
    _path: tuple[str, ...] = ()
    _stored_path: tuple[str, ...] = ()
    _layer_numbers: tuple[int, ...] = ()
    _is_in_feed_forward: bool = False
    _is_generating: bool = False
    _gets_gradient: bool = True

    @property
    def is_decoding(self) -> bool:
        """Whether each row has one new token, which follows those in its cache."""
        return self._is_generating and self.tokens.ids.shape[1] == 1

    def child(self, name: str, *, stored_as: str | None = None, own_seeds: bool = True) -> "Scope":
        """Returns the scope of a submodule.

        Args:
            name: Its name in the parameter tree. An empty name stays in this module.
            stored_as: Its name in a checkpoint, if that differs. `{expert}` in it stands for an
                expert's number, for weights whose first axis is "experts".
            own_seeds: Whether its dropout masks differ from those of a sibling with like names.
        """
        if not name:
            return self
        return dataclasses.replace(
            self,
            tokens=self.tokens._replace(seeds=self.seeds(name)) if own_seeds else self.tokens,
            _params=self._params.get(name, {}),
            _path=(*self._path, name),
            _stored_path=(*self._stored_path, stored_as or name),
        )

    def without_gradient(self) -> "Scope":
        """Returns this scope, for a module whose results only make a choice.

        As in PyTorch, neither its weights nor an adapter on them are then decayed.
        """
        params = jax.lax.stop_gradient(self._params)
        return dataclasses.replace(self, _params=params, _gets_gradient=False)

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        role: Role = Role.OTHER,
        axes: Axes | None = None,
        init: Initializer | None = None,
        trained: bool = True,
        stored_as: str | None = None,
        transposed: bool = False,
        active_share: float = 1.0,
    ) -> Any:
        """Declares one weight of this module, and returns it.

        Args:
            name: Its name in the parameter tree.
            shape: Its shape in one layer.
            role: What it is for.
            axes: A logical axis or None for each dimension. "heads" and "mlp" are split over `tp`,
                and "embed" and "experts" over `fsdp`. By default it is replicated.
            init: Draws it for a model made from a config, as `jax.nn.initializers.ones` does. By
                default it is normal, near 0.
            trained: False makes it a buffer: loaded, held in float32, exported and never trained.
            stored_as: The last part of its name in a checkpoint. By default it is `name`.
            transposed: Whether a checkpoint has its last two axes swapped.
            active_share: How much of a matrix one token uses, for counting FLOPs.

        Returns:
            An array in the dtype in which it is held. A matrix's role also allows an adapted or
            quantised weight, which `easydel_core.linear` applies.
        """
        path = "/".join((*self._path, name))
        if self._declared is None:
            if name not in self._params:
                raise UserError(f"The params lack {path}. Check that they belong to this model.")
            return self._params[name] if trained else jax.lax.stop_gradient(self._params[name])

        shape = tuple(shape)
        axes = axes or (None,) * len(shape)
        if len(axes) != len(shape):
            raise UserError(f"{path} has the shape {shape} and the axes {axes}. Give one for each.")
        if unknown := [axis for axis in axes if axis not in (None, *WEIGHT_AXES)]:
            raise UserError(
                f"{path} has the axis {unknown[0]!r}. Use None or one of {WEIGHT_AXES}."
            )
        if init is not None:
            _check_initializer(path, init, shape)
        is_stacked = bool(self._layer_numbers)
        parameter = Parameter(
            path=path,
            shape=(len(self._layer_numbers), *shape) if is_stacked else shape,
            axes=("layers", *axes) if is_stacked else axes,
            role=Role(role),
            trained=trained,
            module_template=".".join(self._stored_path),
            stored_as=stored_as or name,
            transposed=transposed,
            layer_numbers=self._layer_numbers,
            is_in_feed_forward=self._is_in_feed_forward,
            active_share=active_share,
            init=init or jax.nn.initializers.normal(self._init_std),
            gets_gradient=self._gets_gradient,
        )
        if self._declared.setdefault(path, parameter) != parameter:
            raise UserError(
                f"{path} is declared twice, differently. Give each weight its own name."
            )
        return jax.numpy.zeros(shape)

    def kernel(
        self,
        name: str,
        shape: tuple[int, ...],
        axes: Axes,
        *,
        role: Role = Role.PROJECTION,
        active_share: float = 1.0,
    ) -> Any:
        """Declares and returns the matrix [..., inputs, outputs] of the linear module `name`."""
        return self.child(name, own_seeds=False).weight(
            "kernel",
            shape,
            role=role,
            axes=axes,
            stored_as="weight",
            transposed=True,
            active_share=active_share,
        )

    def bias(self, name: str, size: int) -> Float[Array, " size"]:
        """Declares the bias of the module `name`, and returns it."""
        module = self.child(name, own_seeds=False)
        return module.weight("bias", (size,), role=Role.BIAS, init=jax.nn.initializers.zeros)

    def table(self, name: str, rows: int, width: int) -> Any:
        """Declares the table [rows, width] of the embedding module `name`, and returns it."""
        return self.child(name, own_seeds=False).weight(
            "embedding",
            (rows, width),
            role=Role.EMBEDDING,
            axes=(None, "table"),
            stored_as="weight",
        )

    def linear(
        self,
        name: str,
        x: Float[Array, "batch length inputs"],
        outputs: int,
        *,
        axes: Axes = ("embed", None),
        bias: bool = False,
        role: Role = Role.PROJECTION,
    ) -> Float[Array, "batch length outputs"]:
        """Declares a linear module and applies it, with any adapter or quantisation.

        Args:
            name: The module's name, such as `o_proj`.
            x: Its input.
            outputs: The width of its result.
            axes: The logical axes of its inputs and outputs. See `weight`.
            bias: Whether it has a bias.
            role: What its matrix is for.
        """
        return self.linears({name: outputs}, x, axes=axes, bias=bias, role=role)[0]

    def linears(
        self,
        outputs: Mapping[str, int],
        x: Float[Array, "batch length inputs"],
        *,
        axes: Axes = ("embed", None),
        bias: bool = False,
        role: Role = Role.PROJECTION,
    ) -> list[Float[Array, "batch length _"]]:
        """Is `linear` for several modules with one input, whose adapters then share a matmul.

        `outputs` gives the width of each module's result, by the module's name.
        """
        names = list(outputs)
        kernels = [
            self.kernel(name, (x.shape[-1], outputs[name]), axes, role=role) for name in names
        ]
        stationary = self._is_generating and moves_less_than_weights(x)
        products = linears(
            x, kernels, [axes] * len(names), self.seeds(names[0]), stationary=stationary
        )
        results = []
        for name, y in zip(names, products, strict=True):
            if bias:
                y = y + self.bias(name, outputs[name]).astype(y.dtype)
            results.append(constrain(y, ("batch", "length", axes[1])))
        return results

    def seeds(self, use: str) -> Int[Array, "batch length"] | None:
        """Returns each token's seed for one use of randomness, or None outside training."""
        if self.tokens.seeds is None:
            return None
        return noise.fold(self.tokens.seeds, zlib.crc32(use.encode()) >> 1)

    def dropout(self, use: str, x: Hidden, rate: float) -> Hidden:
        """Applies dropout while training. The mask follows from `use`, the layer and the token."""
        return noise.dropout(x, self.seeds(use), rate or None)


def _check_initializer(path: str, init: Initializer, shape: tuple[int, ...]) -> None:
    try:
        jax.eval_shape(lambda: init(jax.random.key(0), shape, jax.numpy.float32))
    except TypeError as error:
        raise UserError(
            f"{path} has an init that cannot be called as init(key, shape, dtype). Use one of "
            "JAX's initializers, such as jax.nn.initializers.ones."
        ) from error
