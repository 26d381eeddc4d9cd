"""The objective that a run's keys choose."""

from easydel_like.config import RunConfig
from easydel_like.config.objectives import KEYS_READ, SMOOTHED_LOSSES
from easydel_like.config.online import SAMPLING_KEYS
from easydel_like.objectives.cpo import ContrastivePreference
from easydel_like.objectives.dft import DynamicFineTuning
from easydel_like.objectives.distillation import Distillation
from easydel_like.objectives.dpo import DirectPreference
from easydel_like.objectives.grpo import GroupRelativePolicy
from easydel_like.objectives.kto import KahnemanTversky
from easydel_like.objectives.orpo import OddsRatioPreference
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.objectives.ratios import Clipping
from easydel_like.objectives.reward import PairwiseReward
from easydel_like.objectives.rloo import LeaveOneOut
from easydel_like.objectives.sft import SupervisedFineTuning

# Under these names, checkpoints record the objectives and model cards tag them.
NAMES: dict[type, str] = {
    SupervisedFineTuning: "sft",
    DynamicFineTuning: "dft",
    DirectPreference: "dpo",
    OddsRatioPreference: "orpo",
    ContrastivePreference: "cpo",
    KahnemanTversky: "kto",
    PairwiseReward: "reward",
    Distillation: "distillation",
    GroupRelativePolicy: "grpo",
    LeaveOneOut: "rloo",
}
CISPO_LIMIT = 5.0


def built_in_objective(config: RunConfig, vocab_size: int) -> TrainingObjective:
    beta = config.beta
    smoothing = config.dpo_label_smoothing
    match config.method:
        case "sft" if config.loss_type == "dft":
            return DynamicFineTuning.from_keys(config, vocab_size)
        case "sft":
            return SupervisedFineTuning.from_keys(config, vocab_size)
        case "dpo" if config.rl == "ipo":
            return DirectPreference(beta, (("ipo", 1.0),))
        case "dpo":
            weights = config.dpo_loss_weights or [1.0] * len(config.dpo_loss_type)
            losses = tuple(zip(config.dpo_loss_type, weights, strict=True))
            return DirectPreference(beta, losses, smoothing)
        case "orpo":
            return OddsRatioPreference(beta)
        case "cpo":
            gamma = config.simpo_gamma if config.rl == "simpo" else None
            return ContrastivePreference(beta, config.cpo_alpha, smoothing, gamma)
        case "kto":
            return KahnemanTversky(
                beta,
                config.kto_desirable_weight,
                config.kto_undesirable_weight,
                uses_mismatches=config.kto_loss_type == "kto",
            )
        case "reward":
            return PairwiseReward(config.center_rewards_coefficient)
        case "grpo":
            return GroupRelativePolicy(
                loss_type=config.grpo_loss_type,
                clipping=_clipping(config),
                temperature=config.temperature,
                max_length=config.max_completion_length,
                beta=beta,
                by_sequence=config.importance_sampling_level == "sequence",
                corrects_kl=config.use_bias_correction_kl,
            )
        case "rloo":
            return LeaveOneOut(_clipping(config), config.temperature, uses_reference=beta > 0)
    return Distillation(config.kd_beta, config.distillation_temperature)


def _clipping(config: RunConfig) -> Clipping:
    above = config.clip_epsilon_high
    if config.method == "grpo" and config.grpo_loss_type == "cispo":
        return Clipping(0.0, CISPO_LIMIT if above is None else above)
    high = 1 + (config.clip_epsilon if above is None else above)
    return Clipping(
        1 - config.clip_epsilon, high, config.clip_delta if config.rl == "grpo" else None
    )


def idle_keys(config: RunConfig, own: TrainingObjective | None) -> list[str]:
    """Returns the objectives' keys that are set and that this run does not read, with the reason.

    `own` is the user's objective, if the run has one.
    """
    method = config.rl or config.method
    read = set(KEYS_READ[method])
    reason = f"{method} does not use it"
    if config.is_online:
        read |= set(SAMPLING_KEYS)
    if config.is_online and config.rl and not config.beta:
        read.remove("ref_model")
    if own is not None and not config.is_online:
        read &= {"max_prompt_len"}
        if getattr(own, "uses_reference", False):
            read |= {"ref_model", "precompute_ref_log_probs"}
        reason = "the objective is your own"

    def is_set(key: str) -> bool:
        return getattr(config, key) != RunConfig.model_fields[key].default

    keys = dict.fromkeys(key for keys in KEYS_READ.values() for key in keys)
    idle = [f"{key} ({reason})" for key in keys if is_set(key) and key not in read]
    is_unsmoothed = method == "dpo" and set(config.dpo_loss_type).isdisjoint(SMOOTHED_LOSSES)
    if own is None and is_unsmoothed and config.dpo_label_smoothing:
        idle.append(f"dpo_label_smoothing (only {' and '.join(SMOOTHED_LOSSES)} use it)")
    if config.rl or config.reward_model:
        of_masks = filter(is_set, ("train_on_inputs", "ignore_token_zero"))
        idle += [f"{key} (whole answers are scored)" for key in of_masks]
    if config.is_online:
        of_rows = filter(is_set, ("sample_packing", "eval_sample_packing", "pad_to_sequence_len"))
        idle += [f"{key} (completions are always packed)" for key in of_rows]
        if config.eval_batch_size and (config.test_datasets or config.val_set_size):
            idle.append("eval_batch_size (held-out completions are batched as in training)")
    return idle
