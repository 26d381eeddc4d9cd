"""A rough model of a step's memory and time. It only decides which settings to compile."""

import copy
import dataclasses
import math
from collections import Counter
from typing import NamedTuple, Self

import jax

from easydel_like.batching.batch import BatchShape
from easydel_like.models.block import Block
from easydel_like.models.execution import KEPT
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.attention import Attention
from easydel_like.planning.network import network_bandwidth
from easydel_like.planning.plan import step_of
from easydel_like.runtime.chips import chip_of
from easydel_like.step.job import Job
from easydel_like.step.other_weights import abstract_others

MATMUL_EFFICIENCY = 0.75  # about what the compiler's estimates give a layer's matmuls
FLOPS_PER_BYTE_OFF_TPU = 1500
# Weights come over all of a chip's links. The traffic of tp and of a ring stays on one axis.
ONE_AXIS_SLOWDOWN = 2
UNHIDDEN_SHARE = 0.1  # of a transfer that runs beside matmuls
FLOPS_PER_ELEMENT = 10_000  # the memory traffic of a layer's norms and sums, or of a ring's turn
FLOPS_PER_KEPT_VALUE = 2400  # copying it into the layers' stack and out again
MARGIN_PER_DOUBLING = 0.05  # more micro-batches move the weights more, so must clearly pay
LOSS_BYTES = 2**29  # a chunk of logits, and what is made from it
FEED_FORWARD_VALUES = ("gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class Choice:
    """Settings to try. The fields are keys of the run configuration."""

    sharding_array: tuple[int, ...]
    gradient_accumulation_steps: int
    gradient_checkpointing: bool | str
    use_scan_mlp: bool


class _Layers(NamedTuple):
    """Layers that are all alike."""

    number: int  # how many there are
    block: Block
    weights: float  # in the projections that one layer gathers
    values: dict[str, KeptValue]

    def kept(self, choice: Choice) -> dict[str, KeptValue]:
        """Returns the values that one of them keeps for the backward pass."""
        names = set(KEPT[choice.gradient_checkpointing])
        if choice.use_scan_mlp:
            names -= set(FEED_FORWARD_VALUES)
        return {name: value for name, value in self.needed.items() if name in names}

    @property
    def needed(self) -> dict[str, KeptValue]:
        """The values that the backward pass reads, so they are either kept or recomputed."""
        return {name: value for name, value in self.values.items() if not value.is_result}


class Predictor:
    """Predicts a job's step under other settings. Figures are for one device."""

    def __init__(self, job: Job) -> None:
        step = step_of(job)
        state = step.abstract_state
        arrays = jax.tree.leaves((state, job.spec.abstract.frozen, abstract_others(job)))
        on_device = [x for x in arrays if x.sharding.memory_kind != "pinned_host"]
        self._resident = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) / 8 for x in on_device)
        self._trained = sum(x.size for x in state.trained.values())
        self._width = job.arch.hidden_size
        self._length = step.shape.length
        self._itemsize = job.model.dtype.itemsize
        self._rows = job.rows_per_update
        self._slice_length = job.config.scan_mlp_chunk_size
        self._is_full = job.spec.adaptation is None

        self._flops_per_byte = _flops_per_byte(job)

        experts_stay = job.model.config.execution.expert_parallel
        projections = [
            parameter
            for parameter in job.spec.parameters.values()
            if parameter.is_projection and not (experts_stay and parameter.experts)
            if not parameter.is_in_tower
        ]
        self._layers = []
        for block, number in Counter(job.arch.blocks).items():
            layer = job.arch.blocks.index(block)
            weights = sum(math.prod(p.piece_shape) for p in projections if layer in p.layers)
            values = block.kept_values(self._width, self._length)
            self._layers.append(_Layers(number, block, weights, values))

    def for_lanes(self, shape: BatchShape, lanes: int) -> Self:
        """Returns the predictor of a step in which several runs each have a batch of this shape."""
        other = copy.copy(self)
        other._rows = lanes * shape.micro_batches * shape.rows
        other._length = shape.length
        other._trained = lanes * self._trained
        return other

    def _tokens(self, choice: Choice) -> float:
        """Returns the tokens of one micro-batch, with the rows that pad it."""
        dp, fsdp, _, sp = choice.sharding_array
        rows = math.ceil(self._rows / choice.gradient_accumulation_steps / (dp * fsdp))
        return rows * self._length / sp

    def memory(self, choice: Choice) -> float:
        """Returns the peak, in bytes."""
        _, fsdp, tp, sp = choice.sharding_array
        tokens = self._tokens(choice)
        tokens_in_mlp = min(tokens, self._slice_length) if choice.use_scan_mlp else tokens
        kept = 0.0
        passing: float = LOSS_BYTES
        for layers in self._layers:
            widths = [x.width / (tp if x.is_split else 1) for x in layers.kept(choice).values()]
            kept += (
                layers.number * tokens * (layers.block.residual_width(self._width) + sum(widths))
            )
            inner = layers.values["gate"].width / tp if "gate" in layers.values else 0
            working = 4 * tokens_in_mlp * inner + 8 * tokens * self._width
            gathered = 1.5 * layers.weights / tp
            passing = max(passing, self._itemsize * (working + gathered))
        accumulator_bytes = 4 if choice.gradient_accumulation_steps > 1 else 0
        gradients = self._trained * (2 * self._itemsize + accumulator_bytes)
        return (self._resident + gradients) / (fsdp * tp * sp) + self._itemsize * kept + passing

    def time(self, choice: Choice) -> float:
        """Returns the time of a step, in units of one FLOP's."""
        dp, fsdp, tp, sp = choice.sharding_array
        micro_batches = choice.gradient_accumulation_steps
        margin = 1 + MARGIN_PER_DOUBLING * math.log2(micro_batches)
        one = sum(layers.number * self._layer_time(layers, choice) for layers in self._layers)
        between_replicas = self._transfer(4 * self._trained / (fsdp * tp * sp), dp)
        return micro_batches * margin * one + between_replicas

    def _layer_time(self, layers: _Layers, choice: Choice) -> float:
        _, fsdp, tp, sp = choice.sharding_array
        tokens = self._tokens(choice)
        kept = layers.kept(choice)
        uses_of_a_weight = 3 if self._is_full else 2

        forward = sum(value.flops for value in layers.values.values())
        recomputed = sum(value.flops for name, value in layers.needed.items() if name not in kept)
        slicing = 1.05 if choice.use_scan_mlp else 1
        compute = tokens * (uses_of_a_weight * forward + recomputed) / tp * slicing
        compute += tokens * FLOPS_PER_ELEMENT * self._width
        compute += tokens * FLOPS_PER_KEPT_VALUE * sum(value.width for value in kept.values()) / tp

        ring = 0.0
        mixer = layers.block.mixer
        if sp > 1 and isinstance(mixer, Attention):
            compute += tokens * FLOPS_PER_ELEMENT * sp * mixer.heads * mixer.head_dim / tp
            keys_and_values = mixer.kv_heads * (mixer.head_dim + mixer.value_dim)
            ring = self._transfer(5 * tokens * sp * keys_and_values / tp, sp)

        gathers = self._transfer(uses_of_a_weight * layers.weights / tp, fsdp * sp, slowdown=1)
        # Its own shard is copied out of the stack, at about the cost of receiving another.
        compute += gathers / max(fsdp * sp - 1, 1)
        reductions = 4 if "attention_output" in kept else 5
        all_reduces = self._transfer(2 * reductions * tokens * self._width, tp)
        return max(compute, gathers) + UNHIDDEN_SHARE * min(compute, gathers) + ring + all_reduces

    def _transfer(self, values: float, devices: int, slowdown: int = ONE_AXIS_SLOWDOWN) -> float:
        """Returns the time that a collective over so many values and devices takes."""
        return values * (1 - 1 / devices) * self._itemsize * self._flops_per_byte * slowdown


def _flops_per_byte(job: Job) -> float:
    """Returns what a device computes while a byte arrives over all of its links."""
    chip = chip_of(job.mesh)
    if chip is None:
        return FLOPS_PER_BYTE_OFF_TPU
    return MATMUL_EFFICIENCY * chip.peak_flops / network_bandwidth(job.mesh, chip)
