"""A rough model of a step's memory and time. It only decides which settings are worth compiling."""

import dataclasses
import math

import jax

from easydel_like.models.execution import KEPT
from easydel_like.planning.plan import step_of
from easydel_like.step.job import Job

# What a chip computes while a byte arrives, roughly, from v4 to v5p. Weights come over all of its links; the traffic of
# tp and of a ring stays on one axis of the torus.
FLOPS_PER_BYTE, FLOPS_PER_BYTE_ON_ONE_AXIS = 1000, 3000
UNHIDDEN_SHARE = 0.1  # of a transfer that runs beside matmuls
FLOPS_PER_ELEMENT = 10_000  # the memory traffic of a layer's norms and sums, or of one turn of a ring
FLOPS_PER_KEPT_VALUE = 2400  # copying it into the layers' stack and out again
MARGIN_PER_DOUBLING = 0.05  # of the passes, which doubles the weights' traffic: it must be clearly worth it
LOSS_BYTES = 2**29  # a chunk of logits, and what is made from it


@dataclasses.dataclass(frozen=True)
class Choice:
    """The fields are keys of the run configuration."""

    sharding_array: tuple[int, ...]
    gradient_accumulation_steps: int
    gradient_checkpointing: bool | str
    use_scan_mlp: bool


class Predictor:
    """Figures are for one device."""

    def __init__(self, job: Job) -> None:
        arch, state = job.arch, step_of(job).abstract_state
        self._job, self._itemsize = job, job.model.dtype.itemsize
        on_device = [x for x in jax.tree.leaves((state, job.spec.abstract.frozen)) if x.sharding.memory_kind != "pinned_host"]
        self._resident = sum(x.size * jax.dtypes.itemsize_bits(x.dtype) / 8 for x in on_device)
        self._trained = sum(x.size for x in state.trained.values())
        self._layer_weights = sum(p.size for p in job.spec.parameters.values() if p.is_projection) / arch.layers
        routed = arch.experts.per_token if arch.experts else 1
        queries, mlp = arch.heads * arch.head_dim, routed * arch.mlp_size
        self._keys_and_values = 2 * arch.kv_heads * arch.head_dim
        # For each value that a layer can keep: its width, and the inputs to each of its features' matmuls.
        self._values = {
            "qkv": (queries + self._keys_and_values, arch.hidden_size),
            "attention": (queries, 2 * job.config.sequence_len),
            "attention_output": (arch.hidden_size, queries),
            "gate": (mlp, arch.hidden_size),
            "up": (mlp * (arch.mlp != "plain"), arch.hidden_size),
            "down": (arch.hidden_size * routed * bool(arch.experts or arch.norm_outputs), arch.mlp_size),
        }

    def _tokens(self, choice: Choice) -> float:
        """In one pass, with the rows that pad it."""
        dp, fsdp, _, sp = choice.sharding_array
        rows = math.ceil(self._job.rows_per_update / choice.gradient_accumulation_steps / (dp * fsdp))
        return rows * self._job.config.sequence_len / sp

    def _kept(self, choice: Choice) -> set[str]:
        kept = set(KEPT[choice.gradient_checkpointing]) & self._values.keys()
        return kept - {"gate", "up", "down"} if choice.use_scan_mlp else kept

    def memory(self, choice: Choice) -> float:
        (_, fsdp, tp, sp), arch, tokens = choice.sharding_array, self._job.arch, self._tokens(choice)
        split_widths = {name: width / (1 if "output" in name else tp) for name, (width, _) in self._values.items()}
        kept = arch.layers * tokens * (arch.hidden_size + sum(split_widths[name] for name in self._kept(choice)))
        in_mlp = min(tokens, self._job.config.scan_mlp_chunk_size) if choice.use_scan_mlp else tokens
        working = 4 * in_mlp * split_widths["gate"] + 8 * tokens * arch.hidden_size
        gathered = 1.5 * self._layer_weights / tp
        gradients = self._trained * (2 * self._itemsize + 4 * (choice.gradient_accumulation_steps > 1))
        passing = max(self._itemsize * (working + gathered), LOSS_BYTES)
        return (self._resident + gradients) / (fsdp * tp * sp) + self._itemsize * kept + passing

    def time(self, choice: Choice) -> float:
        """In the time of one FLOP."""
        (dp, fsdp, tp, sp), arch, tokens = choice.sharding_array, self._job.arch, self._tokens(choice)
        is_full, kept = self._job.spec.adaptation is None, self._kept(choice)
        flops = {name: 2 * width * inputs for name, (width, inputs) in self._values.items()}
        forward = sum(cost for name, cost in flops.items() if name != "down") + flops["gate"]
        recomputed = sum(cost for name, cost in flops.items() if name not in kept)
        compute = tokens * ((2 + is_full) * forward + recomputed) / tp * (1.05 if choice.use_scan_mlp else 1)
        compute += tokens * FLOPS_PER_ELEMENT * (arch.hidden_size + (sp > 1) * sp * self._values["attention"][0] / tp)
        compute += tokens * FLOPS_PER_KEPT_VALUE * sum(self._values[name][0] for name in kept) / tp

        def moved(values: float, devices: int, cost: int = FLOPS_PER_BYTE_ON_ONE_AXIS) -> float:
            return values * (1 - 1 / devices) * self._itemsize * cost

        gathers = moved((2 + is_full) * self._layer_weights / tp, fsdp * sp, FLOPS_PER_BYTE)
        ring = moved(5 * tokens * sp * self._keys_and_values / tp, sp)
        all_reduces = moved(2 * (4 + ("attention_output" not in kept)) * tokens * arch.hidden_size, tp)
        compute += gathers / max(fsdp * sp - 1, 1)  # its own shard is copied out of the stack, at about the same cost
        layer = max(compute, gathers) + UNHIDDEN_SHARE * min(compute, gathers) + ring + all_reduces
        passes, replicas = choice.gradient_accumulation_steps, moved(4 * self._trained * dp / self._job.mesh.size, dp)
        return passes * (1 + MARGIN_PER_DOUBLING * math.log2(passes)) * arch.layers * layer + replicas
