"""The keys of the methods that train on the model's own samples."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PlainSerializer
from pydantic import PositiveFloat as Positive

from easydel_like.config.section import MOST_TOKENS, Count, Fixed, Rows, Section, Tokens

if TYPE_CHECKING:
    from easydel_like.config.schema import RunConfig

DEFAULT_GENERATIONS = {"grpo": 8, "rloo": 2}
SAMPLING_KEYS = (
    "max_completion_length",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "stop_strings",
)
REWARD_KEYS = (
    "reward_funcs",
    "reward_weights",
    "keep_reasoning_in_content",
    "num_generations",
    "num_generations_eval",
    "generation_batch_size",
    "updates_per_generation",
    "num_iterations",
    "clip_epsilon",
    "clip_epsilon_high",
    "mask_truncated_completions",
)
GRPO_KEYS = (
    "grpo_loss_type",
    "clip_delta",
    "scale_rewards",
    "importance_sampling_level",
    "multi_objective_aggregation",
    "use_bias_correction_kl",
)
RLOO_KEYS = ("normalize_advantages", "reward_clip_range")


def function_name(function: str | Callable[..., Any]) -> str:
    """Returns what the metrics and the stored configuration call a function or a model."""
    if isinstance(function, str):
        return function
    wrapped = getattr(function, "func", function)  # of a partial
    return getattr(wrapped, "__name__", type(wrapped).__name__)


Function = Annotated[str | Callable[..., Any], PlainSerializer(function_name, when_used="json")]


class OnlineKeys(Section):
    """Training on samples: GRPO, RLOO and on-policy distillation"""

    reward_funcs: list[Function] = []
    """What scores the completions: `module.function`, a reward model's hub id or folder, or, from
    Python, a function. Axolotl's `trl:` block may hold this key and those below."""
    reward_weights: Fixed[list[float] | None] = None
    """The weight of each of `reward_funcs`. Unset, 1 each."""
    keep_reasoning_in_content: Fixed[bool] = False
    """Leave reasoning between plain tags, such as `<think>`, in the `content` that rewards get. It
    is on in TRL's classes."""
    num_generations: Fixed[Annotated[Rows, Field(ge=2)] | None] = None
    """Completions of each prompt. Unset, 8 in GRPO and 2 in RLOO."""
    num_generations_eval: Rows | None = None
    """Completions of each held-out prompt. Unset, as in training."""
    max_completion_length: Fixed[Tokens] = 512
    """The most tokens in a completion. It and the prompt must fit `sequence_len`."""
    temperature: Fixed[Positive] = 1.0
    """It divides the logits in sampling, and in the loss of GRPO and RLOO."""
    top_k: Fixed[Annotated[int, Field(ge=0, le=MOST_TOKENS)]] = 0
    """Sample among so many of the likeliest tokens; 0 means all."""
    top_p: Fixed[Annotated[float, Field(gt=0, le=1)]] = 1.0
    """Sample among the likeliest tokens that hold this share of the probability."""
    min_p: Fixed[Annotated[float, Field(ge=0, le=1)]] = 0
    """Leave out tokens that are less likely than this share of the likeliest one."""
    repetition_penalty: Fixed[Positive] = 1.0
    """Above 1, it lowers the logits of tokens that the prompt or the completion has."""
    stop_strings: Fixed[list[Annotated[str, Field(min_length=1)]]] = []
    """Texts that end a completion, beside the model's stop tokens."""
    generation_batch_size: Fixed[Rows | None] = None
    """Completions in a round, which is a multiple of those in an update. Unset, one update's."""
    updates_per_generation: Fixed[Rows | None] = None
    """The updates that share out a round, instead of `generation_batch_size`."""
    num_iterations: Fixed[Count] = 1
    """How many times each round is trained on."""
    grpo_loss_type: Fixed[Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo"]] = "dapo"
    """How GRPO weighs and clips its tokens. In the `trl:` block it is `loss_type`."""
    clip_epsilon: Fixed[Annotated[float, Field(ge=0)]] = 0.2
    """How far the ratio to the sampling policy may fall below 1. Also `trl.epsilon`."""
    clip_epsilon_high: Fixed[Annotated[float, Field(ge=0)] | None] = None
    """How far it may rise above 1; unset, as far. For `cispo` it is the ratio's own limit; unset,
    5. Also `trl.epsilon_high`."""
    clip_delta: Fixed[Positive | None] = None
    """A limit on the ratio of completions with a negative advantage. Also `trl.delta`."""
    scale_rewards: Fixed[Literal["group", "batch", "none"]] = "group"
    """Whose standard deviation divides the advantages: the prompt's completions', the round's, or
    none."""
    importance_sampling_level: Fixed[Literal["token", "sequence"]] = "token"
    """Whether each token has its own ratio, or each completion has one, as in GSPO."""
    multi_objective_aggregation: Fixed[Literal["sum_then_normalize", "normalize_then_sum"]] = (
        "sum_then_normalize"
    )
    """Whether rewards are added up as they are, or each is standardised in its group first."""
    mask_truncated_completions: Fixed[bool] = False
    """Leave out of the loss the completions that reach `max_completion_length` unfinished."""
    use_bias_correction_kl: Fixed[bool] = False
    """Multiply GRPO's KL term by the token's ratio. It is on by default in `GRPOConfig`."""
    normalize_advantages: Fixed[bool] = False
    """Standardise RLOO's advantages over the round."""
    reward_clip_range: Fixed[tuple[float, float] | None] = None
    """The least and the greatest reward in RLOO."""


def online_faults(config: "RunConfig") -> Iterator[str]:
    """Yields a message for each rule between these keys that is broken."""
    entries = [*config.datasets, *config.test_datasets]
    if not config.reads_prompts and any(entry.transform for entry in entries):
        yield "A data set's transform makes prompts for rl: grpo or rloo. Set rl, or remove it."
    if not config.is_online:
        return
    if config.rl and not config.reward_funcs and not config.environment_factory:
        yield f"rl: {config.rl} needs reward_funcs. Name a function, as in [rewards.is_correct]."
    weights = config.reward_weights
    if config.rl and weights is not None and len(weights) != len(config.reward_funcs):
        yield (
            f"reward_weights has {len(weights)} weights for {len(config.reward_funcs)} "
            "reward_funcs. Give one for each."
        )
    if config.generation_batch_size and config.updates_per_generation:
        yield "generation_batch_size and updates_per_generation are both set. Keep one."
    if config.max_completion_length >= config.sequence_len:
        yield (
            f"sequence_len is {config.sequence_len}, and must hold a prompt and "
            f"max_completion_length ({config.max_completion_length}). Raise it, or lower that."
        )
