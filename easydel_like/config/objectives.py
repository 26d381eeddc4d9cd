"""The keys that choose a built-in objective other than supervised fine-tuning, and tune it."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field
from pydantic import NonNegativeFloat as NonNegative
from pydantic import PositiveFloat as Positive

from easydel_like.config.online import GRPO_KEYS, REWARD_KEYS, RLOO_KEYS, SAMPLING_KEYS
from easydel_like.config.section import Fixed, Section, Tokens

Method = Literal["sft", "dpo", "orpo", "cpo", "kto", "reward", "distillation", "grpo", "rloo"]
DpoLoss = Literal[
    "sigmoid",
    "sigmoid_norm",
    "sigmoid_smoothed",
    "hinge",
    "ipo",
    "ipo_summed",
    "robust",
    "apo_zero",
    "apo_down",
    "sft",
]
METHOD_OF_RL: dict[str, Method] = {
    "dpo": "dpo",
    "ipo": "dpo",
    "orpo": "orpo",
    "cpo": "cpo",
    "simpo": "cpo",
    "kto": "kto",
    "grpo": "grpo",
    "rloo": "rloo",
}
ONLINE_METHODS = ("grpo", "rloo")
DEFAULT_BETAS = {"grpo": 0.0, "rloo": 0.05}
SMOOTHED_LOSSES = ("robust", "sigmoid_smoothed")
_REFERENCE_KEYS = ("ref_model", "precompute_ref_log_probs")
_DPO_KEYS = ("rl_beta", "max_prompt_len", "dpo_loss_type", "dpo_loss_weights", *_REFERENCE_KEYS)
_CPO_KEYS = ("rl_beta", "max_prompt_len", "dpo_label_smoothing", "cpo_alpha")
_KTO_KEYS = ("kto_loss_type", "kto_desirable_weight", "kto_undesirable_weight")
# The keys that each value of `rl`, and each other method, reads.
KEYS_READ = {
    "sft": ("loss_type", "label_smoothing_factor", "z_loss"),
    "dpo": (*_DPO_KEYS, "dpo_label_smoothing"),
    "ipo": ("rl_beta", "max_prompt_len", *_REFERENCE_KEYS),
    "orpo": ("rl_beta", "max_prompt_len"),
    "cpo": _CPO_KEYS,
    "simpo": (*_CPO_KEYS, "simpo_gamma"),
    "kto": ("rl_beta", "max_prompt_len", *_KTO_KEYS, *_REFERENCE_KEYS),
    "reward": ("center_rewards_coefficient",),
    "distillation": ("kd_beta", "kd_on_policy", "distillation_temperature"),
    "grpo": ("rl_beta", "ref_model", *SAMPLING_KEYS, *REWARD_KEYS, *GRPO_KEYS),
    "rloo": ("rl_beta", "ref_model", *SAMPLING_KEYS, *REWARD_KEYS, *RLOO_KEYS),
}


class ObjectiveKeys(Section):
    """Preferences, rewards and distillation"""

    rl: Fixed[Literal["dpo", "ipo", "orpo", "cpo", "simpo", "kto", "grpo", "rloo"] | None] = None
    """Train on preferences or on rewards with this method. `ipo` is DPO with that loss."""
    rl_beta: Fixed[NonNegative | None] = None
    """The method's β. Unset, 0.1, but 0 in GRPO and 0.05 in RLOO. Also spelled `dpo_beta`,
    `orpo_alpha` and `trl.beta`."""
    max_prompt_len: Fixed[Tokens | None] = None
    """Where a prompt and its answer exceed `sequence_len`, first cut the prompt to its last so many
    tokens."""
    dpo_loss_type: Fixed[Annotated[list[DpoLoss], Field(min_length=1)]] = ["sigmoid"]
    """DPO's loss, or several to add up."""
    dpo_loss_weights: Fixed[list[float] | None] = None
    """The weight of each of those losses. Unset, 1 each."""
    dpo_label_smoothing: Fixed[Annotated[float, Field(ge=0, lt=0.5)]] = 0
    """The share of pairs that are taken to be labelled the wrong way round, in the losses `robust`
    and `sigmoid_smoothed`, and in CPO and SimPO."""
    cpo_alpha: Fixed[NonNegative] = 1.0
    """The weight of the chosen answers' cross-entropy in CPO and SimPO. Pure SimPO needs 0."""
    simpo_gamma: Fixed[float] = 0.5
    """The margin that SimPO asks for."""
    kto_loss_type: Fixed[Literal["kto", "apo_zero_unpaired"]] = "kto"
    """KTO's loss. `apo_zero_unpaired` makes no estimate of the KL divergence."""
    kto_desirable_weight: Fixed[NonNegative] = 1.0
    """The weight of rows whose label is true."""
    kto_undesirable_weight: Fixed[NonNegative] = 1.0
    """The weight of rows whose label is false."""
    ref_model: str | None = None
    """A hub id or folder with the reference model. Unset, it is the run's first weights."""
    precompute_ref_log_probs: bool = False
    """Score the data with the reference before training, and then free it."""
    reward_model: Fixed[bool] = False
    """Train a model that gives a text one score, on pairs."""
    center_rewards_coefficient: Fixed[NonNegative] = 0
    """The weight of a term that keeps a pair's scores centred on 0."""
    teacher_model: str | None = None
    """A hub id or folder to distil from. It needs the same tokenizer."""
    teacher_load_in_4bit: Fixed[bool] = False
    """Hold the teacher in 4 bits."""
    teacher_load_in_8bit: Fixed[bool] = False
    """Hold the teacher in 8 bits."""
    kd_beta: Fixed[Annotated[float, Field(ge=0, le=1)]] = 0
    """The β of the generalised Jensen-Shannon divergence. 0 is KL(teacher ‖ student), and 1 is
    KL(student ‖ teacher)."""
    kd_on_policy: Fixed[Annotated[float, Field(ge=0, le=1)]] = 0
    """The share of updates whose answers the student writes itself. At 1, the data needs only
    prompts."""
    distillation_temperature: Fixed[Positive] = 1.0
    """It divides both models' logits in the divergence."""
    disable_dropout: Fixed[bool | None] = None
    """Train without dropout, the adapter's included. Unset, false for supervised fine-tuning,
    GRPO and RLOO, and true for the other methods."""

    @property
    def method(self) -> Method:
        """The built-in objective that the keys choose."""
        if self.rl:
            return METHOD_OF_RL[self.rl]
        if self.reward_model:
            return "reward"
        return "distillation" if self.teacher_model else "sft"

    @property
    def beta(self) -> float:
        """`rl_beta`, or else the method's default."""
        return DEFAULT_BETAS.get(self.method, 0.1) if self.rl_beta is None else self.rl_beta

    @property
    def has_rewards(self) -> bool:
        """Whether the run trains on its own samples by their rewards."""
        return self.method in ONLINE_METHODS

    @property
    def is_online(self) -> bool:
        """Whether the run trains on its own samples."""
        distils_samples = self.method == "distillation" and self.kd_on_policy > 0
        return self.has_rewards or distils_samples

    @property
    def reads_prompts(self) -> bool:
        """Whether the data needs no answers, since the model writes them all."""
        return self.is_online and (self.rl is not None or self.kd_on_policy == 1)


def objective_faults(keys: ObjectiveKeys) -> Iterator[str]:
    """Yields a message for each rule between these keys that is broken."""
    chosen = [key for key in ("rl", "reward_model", "teacher_model") if getattr(keys, key)]
    if len(chosen) > 1:
        yield f"{' and '.join(chosen)} each choose an objective. Keep one."
    if keys.rl and keys.rl_beta == 0 and not keys.is_online:
        yield f"rl_beta is 0, at which {keys.rl} learns nothing. 0.1 is usual."
    weights = keys.dpo_loss_weights
    if weights is not None and len(weights) != len(keys.dpo_loss_type):
        yield (
            f"dpo_loss_weights has {len(weights)} weights for {len(keys.dpo_loss_type)} losses. "
            "Give one for each of dpo_loss_type."
        )
    for key in ("teacher_load_in_4bit", "teacher_load_in_8bit"):
        if getattr(keys, key) and not keys.teacher_model:
            yield f"{key} needs teacher_model. Set it, or remove the key."
