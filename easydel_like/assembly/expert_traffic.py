"""Whether tokens go to the experts or experts to the tokens, by the bytes that each way moves."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from easydel_core.experts.exchange import SPARE_CAPACITY, TRIPS
from easydel_like.config import RunConfig
from easydel_like.models.declaration import Parameter


class ExpertTraffic(NamedTuple):
    """The bytes that a device receives for all layers of experts in a micro-batch, either way."""

    gathered: float
    exchanged: float  # if routing is even; infinite if the mesh cannot split the experts


def expert_traffic(
    config: RunConfig, parameters: Iterable[Parameter], itemsize: int
) -> ExpertTraffic:
    """Weighs the two ways, for a configuration whose mesh and batch are numbers."""
    dp, fsdp, tp, sp = map(int, config.sharding_array)
    rows = int(config.micro_batch_size or 1)
    if config.global_batch_size:
        shards = int(config.gradient_accumulation_steps) * dp * fsdp
        rows = math.ceil(config.global_batch_size / shards)
    tokens = rows * config.sequence_len / sp
    weight_bytes = config.quantization_bits / 8 if config.quantization_bits else itemsize
    gathers = 2 if config.adapter else 3  # forward, backward, and the gradient's reduce-scatter

    gathered = 0.0
    exchanged = 0.0
    for parameter in parameters:
        if not parameter.experts:
            continue
        held = gathers * parameter.size * weight_bytes / tp
        gathered += held * (1 - 1 / (fsdp * sp))
        holders = math.prod(_splitting(parameter.experts, (fsdp, sp)))
        if holders == 1:
            exchanged = math.inf
        exchanged += held / holders * (1 - holders / (fsdp * sp))
        if parameter.axes[-1] == "embed":  # the one matrix of an expert that gives its result
            choices = tokens * parameter.active_share * parameter.experts * len(parameter.layers)
            row_bytes = parameter.shape[-1] * itemsize
            exchanged += TRIPS * SPARE_CAPACITY * choices * row_bytes * (1 - 1 / holders)
    return ExpertTraffic(gathered, exchanged)


def _splitting(experts: int, sizes: Iterable[int]) -> Iterable[int]:
    """Yields the sizes of the mesh axes that divide the experts, as `layout` takes them."""
    for size in sizes:
        if experts % size == 0:
            experts //= size
            yield size
