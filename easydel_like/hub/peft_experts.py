"""PEFT's layout of an adapter on experts, both ways.

All of a layer's experts share one `lora_A` [experts * rank, inputs] and one `lora_B`
[outputs, rank * experts]. An expert's rows of A follow each other, while its columns of B are
`experts` apart.
"""

from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from einops import rearrange

from easydel_core.lora import LoraWeight, Weight
from easydel_like.models.adapter import Adaptation
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.declaration import Parameter
from easydel_like.models.peft_names import ExpertTensor, module_of_experts, sibling

OUR_A = "experts inputs rank"
PEFT_A = "(experts rank) inputs"
OUR_B = "parts experts rank outputs"

Read = Callable[[str, tuple[int, ...]], np.ndarray]  # from a tensor's name and its expected shape


def _peft_b(tensor: ExpertTensor, model: PretrainedConfig) -> str:
    rows = "(outputs parts)" if tensor.is_interleaved(model) else "(parts outputs)"
    return f"{rows} (rank experts)"


def factor_name(parameter: Parameter, field: str, layer: int | None, adaptation: Adaptation) -> str:
    """Returns the name of the tensor that holds the factor `a` or `b` of the experts' matrix.

    PEFT wraps the experts' module once for each adapted tensor, and for `down_proj` last. Only the
    depth of that nesting tells the tensors apart.
    """
    down = sibling(parameter.path, "down_proj")
    has_down = down in adaptation.ranks and parameter.piece_of(adaptation.ranks[down], layer)
    nesting = ".base_layer" if has_down and parameter.path != down else ""
    return f"{module_of_experts(parameter, layer)}{nesting}.lora_{field.upper()}.weight"


def stored_factors(
    tensor: ExpertTensor,
    weights: Mapping[str, Weight],
    adaptation: Adaptation,
    model: PretrainedConfig,
) -> Iterator[tuple[str, jax.Array]]:
    """Yields A and B of each layer in which `tensor` is adapted, with their names."""
    first = tensor.parts[0]
    adapters = [weights[part.path] for part in tensor.parts]
    factors = [(x.a, x.b) for x in adapters if isinstance(x, LoraWeight)]
    for layer in first.layers:
        if not (rank := adaptation.rank(first, layer)):
            continue
        own = first.piece_of(factors, layer)
        a = rearrange(own[0][0][..., :rank], f"{OUR_A} -> {PEFT_A}")
        b = rearrange([b[:, :rank] for _, b in own], f"{OUR_B} -> {_peft_b(tensor, model)}")
        yield factor_name(first, "a", layer, adaptation), a.astype("float32")
        yield factor_name(first, "b", layer, adaptation), b.astype("float32")


def read_factors(
    tensor: ExpertTensor, read: Read, adaptation: Adaptation, model: PretrainedConfig
) -> dict[str, np.ndarray]:
    """Returns the stacked factors of the adapter on `tensor`, by path."""
    first = tensor.parts[0]
    *stack, experts, inputs, outputs = first.shape
    parts = len(tensor.parts)
    widest = adaptation.ranks[first.path].max()
    a = np.zeros((*stack, experts, inputs, widest), np.float32)
    b = np.zeros((*stack, parts, experts, widest, outputs), np.float32)
    for layer in first.layers:
        if not (rank := adaptation.rank(first, layer)):
            continue
        stored_a = read(factor_name(first, "a", layer, adaptation), (experts * rank, inputs))
        stored_b = read(
            factor_name(first, "b", layer, adaptation), (parts * outputs, rank * experts)
        )
        first.piece_of(a, layer)[..., :rank] = rearrange(
            stored_a, f"{PEFT_A} -> {OUR_A}", rank=rank
        )
        first.piece_of(b, layer)[..., :rank, :] = rearrange(
            stored_b, f"{_peft_b(tensor, model)} -> {OUR_B}", rank=rank, parts=parts
        )
    of_parts = {f"{part.path}/b": b[..., n, :, :, :] for n, part in enumerate(tensor.parts)}
    return {f"{first.path}/a": a} | of_parts
