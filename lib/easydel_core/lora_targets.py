"""`rapture`: finds the weights to adapt in any parameter tree, and works out their axes."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax
from flax import linen, nnx

from easydel_core.errors import UserError, did_you_mean
from easydel_core.lora import (
    GeneralLoraWeight,
    LoraWeight,
    Tree,
    adapt,
    as_matrix,
    is_special,
    map_weights,
    named_weights,
    path_name,
)

Shape = tuple[int, ...]
KernelAxes = tuple[int, int]  # how many of a kernel's last axes are inputs, and then outputs
MATRIX: KernelAxes = (1, 1)
# The projections of Flax's attention, which keep the heads as an axis.
ATTENTION: dict[str, KernelAxes] = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def rapture(
    params: Tree,
    targets: Collection[str],
    key: jax.Array,
    *,
    rank: int,
    alpha: float,
    axes: Mapping[str, KernelAxes] | None = None,
    **options: Any,
) -> Tree:
    """Puts a fresh adapter on each kernel that has one of `targets` in its path.

    A kernel with more than two axes is read from its bias, or as a part of Flax's attention.
    Failing both, it is taken for a stack of matrices, and `axes` can say otherwise.

    Args:
        params: Any parameter tree, or an NNX module or state. Leaves named `bias` or `scale` are
            no kernels.
        targets: Module names, such as `q_proj`.
        key: Decides the adapters' random factors.
        rank: Their rank.
        alpha: The update is scaled by `alpha / rank`.
        axes: For kernels with more than two axes: how many are inputs and how many outputs, by a
            name in the path. Axes before those stack layers. A 2-D convolution has `(3, 1)`.
        **options: `gaussian`, `dora`, `dropout` and `dtype`.

    Returns:
        The tree, with a `LoraWeight` in each target's place. `with_lora` runs a module on it.

    Example:
        >>> params = {"q_proj": {"kernel": jnp.eye(8)}}
        >>> adapted = rapture(params, ["q_proj"], jax.random.key(0), rank=2, alpha=4)
    """
    weights = named_weights(params)
    names = _parameter_names(params)
    shapes = {name: getattr(weights[path], "shape", ()) for path, name in names.items()}
    kernels = [
        path
        for path, name in names.items()
        if len(shapes[name]) >= 2 and name.rpartition("/")[2] not in ("bias", "scale")
    ]
    _require_matches("The LoRA target", targets, [names[path] for path in kernels])
    chosen = {path for path in kernels if _matches(targets, names[path])}
    larger = [names[path] for path in chosen if len(shapes[names[path]]) > 2]
    _require_matches("In axes,", axes or {}, larger, "target with more than two axes")

    def wrap(path: str, weight: Any) -> Any:
        if path not in chosen:
            return weight
        name = names[path]
        own_key = jax.random.fold_in(key, kernels.index(path))
        settings: dict[str, Any] = options | {"embedding": name.endswith("embedding")}
        settings["dropout"] = settings.get("dropout") or None
        layout = _layout(name, shapes, axes or {}, rank)
        if layout is None:
            return adapt(weight, own_key, rank, alpha / rank, **settings)
        flat = adapt(as_matrix(weight, layout), own_key, rank, alpha / rank, **settings)
        return _on_kernel(flat, weight, layout)

    return map_weights(wrap, params)


def axes_remedy(name: str, layout: KernelAxes | None) -> str:
    """Returns the sentence that tells a user how to declare a kernel's axes."""
    *_, module = name.split("/")[:-1] or [name]
    if layout:
        return f"Give rapture axes={{{module!r}: {layout}}}."
    return (
        f"Give rapture axes={{{module!r}: (inputs, outputs)}}, with the number of axes of each "
        "kind: (3, 1) for a 2-D convolution, or (1, 1) for a stack of matrices."
    )


def _parameter_names(params: Tree) -> dict[str, str]:
    """Returns each parameter's name, by the path of its array.

    Flax's boxes add `/value` to a path, which is no part of the name. NNX variables that are no
    parameters, such as running means, are left out.
    """

    def is_leaf(node: Any) -> bool:
        return is_special(node) or isinstance(node, nnx.Variable | linen.meta.AxisMetadata)

    names = {}
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_leaf):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
            continue
        for inner, _ in jax.tree.leaves_with_path(node, is_leaf=is_special):
            names[path_name((*path, *inner))] = path_name(path)
    return names


def _matches(parts: Collection[str], name: str) -> bool:
    return not set(parts).isdisjoint(name.split("/"))


def _require_matches(
    subject: str, parts: Collection[str], names: list[str], kind: str = "matrix"
) -> None:
    known = {part for name in names for part in name.split("/")}
    if unknown := sorted(set(parts) - known):
        hint = did_you_mean(unknown[0], known)
        if known and not hint:
            hint = f" A name is one part of a path, such as of {min(names)!r}."
        raise UserError(f"{subject} {unknown[0]!r} matches no {kind}.{hint}")


def _layout(
    name: str, shapes: Mapping[str, Shape], declared: Mapping[str, KernelAxes], rank: int
) -> KernelAxes | None:
    """Returns a kernel's axes, or None for a matrix or what looks like a stack of them."""
    shape = shapes[name]
    if len(shape) == 2:
        return None
    # The innermost module wins. The leaf's own name, such as `kernel`, stands for all the rest.
    *modules, leaf = name.split("/")
    for part in (*reversed(modules), leaf):
        if part in declared:
            return _checked(declared[part], name, shape)
    layout = _as_attention(name, shapes) or _from_bias(name, shapes)
    if layout:
        return None if layout == MATRIX else layout
    inputs, outputs = shape[-2:]
    if rank * (inputs + outputs) > inputs * outputs and "layers" not in name:
        # It may well be a stack of narrow matrices. If it is not, `with_lora` refuses it.
        warnings.warn(
            f"{name} has the shape {shape}. Taken for a stack of {inputs} by {outputs} matrices, "
            f"it gets an adapter larger than itself. {axes_remedy(name, None)}",
            stacklevel=2,
        )
    return None


def _checked(layout: Any, name: str, shape: Shape) -> KernelAxes:
    match layout:
        case (int(inputs), int(outputs)) if min(layout) >= 1 and sum(layout) <= len(shape):
            return inputs, outputs
    raise UserError(
        f"axes gives {layout!r} for {name}, which has the shape {shape}: expected two numbers "
        f"above 0 that add up to {len(shape)} at most."
    )


def _as_attention(name: str, shapes: Mapping[str, Shape]) -> KernelAxes | None:
    """Knows Flax's attention by its four kernels, which it has with or without biases."""
    parts = name.split("/")
    if len(parts) < 2 or parts[-2] not in ATTENTION:
        return None
    query, key, value, out = (
        shapes.get("/".join((*parts[:-2], module, "kernel")), ()) for module in ATTENTION
    )
    if not len(query) == len(key) == len(value) == len(out) >= 3:
        return None
    has_heads = out[:-1] == (*query[:-3], query[-2], value[-1])
    return ATTENTION[parts[-2]] if has_heads else None


def _from_bias(name: str, shapes: Mapping[str, Shape]) -> KernelAxes | None:
    """A bias has its kernel's axes, less the inputs. Of two readings, the deeper stack wins."""
    if name.rpartition("/")[2] != "kernel":
        return None
    kernel = shapes[name]
    bias = shapes.get(name.removesuffix("kernel") + "bias", ())
    inputs = len(kernel) - len(bias)
    for stack in reversed(range(len(bias))):
        if inputs >= 1 and bias == kernel[:stack] + kernel[stack + inputs :]:
            return inputs, len(bias) - stack
    return None


def _on_kernel(flat: LoraWeight, kernel: Any, layout: KernelAxes) -> GeneralLoraWeight:
    return GeneralLoraWeight(
        kernel, flat.a, flat.b, flat.scale, flat.magnitude, dropout=flat.dropout, axes=layout
    )
