"""How a model runs: the settings that change its speed and memory, but not its numbers."""

import dataclasses
from collections.abc import Callable

import jax

from easydel_core.attention import AttentionKernel
from easydel_core.errors import UserError
from easydel_core.kernels.ring import ATTENTION
from easydel_core.mesh import device_kind, on_tpu, shards_of
from easydel_core.projection import LOW_RANK
from easydel_like.config import axolotl_keys

WITHOUT_PALLAS = ("TPU v2", "TPU v3")  # Mosaic has no bfloat16 matmul for them
# Where the Pallas loss's schedule is shorter than XLA's estimate for the plain loss.
# benchmarks/kernel_schedule.py compares the two.
FUSED_LOSS_WINS = ("TPU v5 lite", "TPU v5e", "TPU v5", "TPU v5p")
LAYER_INPUT = "layer_input"  # always kept; it needs a name only to be offloaded
# What each value of `gradient_checkpointing` keeps of a layer, from the least to the most. Gathered
# weights and elementwise results are never kept: they are large, and cheap to make again.
KEPT: dict[bool | str, tuple[str, ...]] = {
    True: (),
    "save_attention": (ATTENTION, LOW_RANK),
    "save_projections": (ATTENTION, LOW_RANK, "qkv", "attention_output"),
    "save_gate": (ATTENTION, LOW_RANK, "qkv", "attention_output", "gate"),
    False: (ATTENTION, LOW_RANK, "qkv", "attention_output", "gate", "up", "down"),
}


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a model runs.

    The fields mean what the run configuration's keys of the same names do, and `axis_dims` is
    `sharding_array`. Kernels follow the ambient mesh's devices, and not the default backend.
    """

    axis_dims: tuple[int, ...] = (1, -1, 1, 1)
    kernels: str = "auto"
    attn_mechanism: str = "auto"
    block_q: int | None = None
    block_k: int | None = None
    block_k_major: int | None = None
    use_scan_mlp: bool = False
    scan_mlp_chunk_size: int = 1024
    gradient_checkpointing: bool | str = True
    activation_offloading: bool = False
    expert_parallel: bool = False

    def __post_init__(self) -> None:
        mechanism = axolotl_keys.ATTENTION_MECHANISMS.get(self.attn_mechanism, self.attn_mechanism)
        policy = self.gradient_checkpointing or False
        known_policy = axolotl_keys.RECOMPUTATION_POLICIES.get(str(policy), policy)
        object.__setattr__(self, "axis_dims", tuple(self.axis_dims))
        object.__setattr__(self, "attn_mechanism", mechanism)
        object.__setattr__(self, "gradient_checkpointing", known_policy)
        if self.attn_mechanism != "auto":
            AttentionKernel(self.attn_mechanism)
        if self.gradient_checkpointing not in KEPT:
            raise UserError(f"gradient_checkpointing is {policy!r}: expected one of {list(KEPT)}.")
        if self.kernels not in ("auto", "xla", "pallas"):
            raise UserError(f"kernels is {self.kernels!r}: expected auto, xla or pallas.")

    @property
    def pallas(self) -> bool:
        """Whether the layers use Pallas kernels."""
        if self.kernels == "auto":
            return on_tpu() and device_kind() not in WITHOUT_PALLAS
        return self.kernels == "pallas"

    @property
    def pallas_loss(self) -> bool:
        """Whether the loss does."""
        if self.kernels == "auto":
            return device_kind() in FUSED_LOSS_WINS
        return self.kernels == "pallas"

    def attention_kernel(self) -> AttentionKernel:
        """Returns how attention is computed."""
        if self.attn_mechanism != "auto":
            mechanism = self.attn_mechanism
        elif shards_of("length") > 1:
            mechanism = "ring"
        else:
            mechanism = "flash"
        blocks = (self.block_q, self.block_k, self.block_k_major)
        return AttentionKernel(mechanism, self.pallas, *blocks)

    @property
    def recomputation_policy(self) -> Callable[..., bool]:
        """The policy for `jax.checkpoint` around a layer."""
        kept = KEPT[self.gradient_checkpointing]
        if not (self.activation_offloading and on_tpu()):
            return jax.checkpoint_policies.save_only_these_names(*kept)
        return jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[],
            names_which_can_be_offloaded=[LAYER_INPUT, *kept],
            offload_src="device",
            offload_dst="pinned_host",
        )


FIELDS = tuple(field.name for field in dataclasses.fields(Execution))


def pallas_in_words() -> str:
    """Returns how a Pallas kernel runs on the ambient mesh, for a run's header."""
    return "Pallas" if on_tpu() else "Pallas, interpreted"
