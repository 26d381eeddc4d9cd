"""What the front ends' argument classes share."""

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, TypeVar

from easydel_core.errors import UserError, did_you_mean
from easydel_like.compat.flags import flag, unused_field
from easydel_like.config import TaskSpec
from easydel_like.config.refusals import Refusals

Keys = dict[str, Any]  # values as the script gave them, not yet checked
Meaning = TypeVar("Meaning")
MOST_CHOICES_LISTED = 12
OWN_LOSS = (
    "For a loss of your own, give easydel_like.Trainer a TrainingObjective, as "
    "docs/guides/objectives.md shows."
)
NO_ENCODERS = "Only decoders are trained. Choose a model from docs/reference/models.md."
# Keywords that a front end may lack, for things that can be done.
OTHER_WAYS = {
    **dict.fromkeys(("loss_fn", "loss_func", "loss_function", "objective"), OWN_LOSS),
    **dict.fromkeys(("push_to_hub", "hub_model_id"), "Call easydel_like.upload on the result."),
}


class CheckedKeywords:
    """Refuses an unknown keyword with the nearest valid one, which a dataclass would not offer."""

    _unsupported: ClassVar[Mapping[str, str]] = {}  # fields that the trainer will refuse

    def __new__(cls, *_: object, **keywords: object) -> Self:
        cls._check_keywords(keywords)
        return super().__new__(cls)

    @classmethod
    def _check_keywords(cls, keywords: Mapping[str, object]) -> None:
        valid = inspect.signature(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in valid.values())
        if not takes_any and keywords.keys() - valid.keys():
            refuse_keywords(keywords, valid, cls._unsupported, cls.__name__)


@dataclasses.dataclass(kw_only=True)
class RunKeys(CheckedKeywords):
    """Keys of the run configuration that both front ends take as they are.

    They overrule what a front end derives from its own fields.
    """

    sharding_array: tuple[int, ...] | str | None = flag()
    global_batch_size: int | None = None
    shuffle: bool | None = flag()
    attn_mechanism: str | None = None
    kernels: str | None = None
    block_q: int | None = None
    block_k: int | None = None
    block_k_major: int | None = None
    use_scan_mlp: bool | None = flag()
    scan_mlp_chunk_size: int | None = None
    fsdp_offload_params: bool | None = flag()
    activation_offloading: bool | None = flag()
    expert_parallel: bool | str | None = flag()
    int8_matmul: bool | None = flag()
    z_loss: float | None = None
    neftune_noise_alpha: float | None = None
    unfrozen_parameters: list[str] | None = None
    fix_untrained_tokens: bool | None = flag()
    embedding_lr: float | None = None
    embedding_lr_scale: float | None = None
    dataset_exact_deduplication: bool | None = flag()
    min_sample_len: int | None = None
    profiler_steps: int | None = None
    profiler_steps_start: int | None = None
    ignore_token_zero: bool | None = flag()
    record_update_metrics: bool | None = flag()
    selective_updates: bool | None = flag()
    recipe: str | None = None
    eval_tasks: list[TaskSpec | Keys] | None = flag()
    sample_prompts: list[str] | None = None
    merge_lora: bool | None = flag()
    export_dtype: str | None = None
    overwrite_output_dir: bool | None = flag()
    resume_from_checkpoint: str | None = None
    auto_resume_from_checkpoints: bool | None = flag()
    save_interval: float | str | None = flag()
    training_time: float | str | None = flag()


def run_keys(arguments: RunKeys) -> Keys:
    """Returns the fields of `RunKeys` that are set."""
    values = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(RunKeys)}
    return {name: value for name, value in values.items() if value is not None}


def unused_fields(defaults: Mapping[str, object]) -> type:
    """Returns a base class with a keyword field for each name, which is only noted or refused.

    The fields are marked as unused, so that the API reference can leave them out.
    """
    fields = [(name, *unused_field(default)) for name, default in defaults.items()]
    return dataclasses.make_dataclass("UnusedFields", fields, kw_only=True)


def changed(arguments: object, *names: str) -> list[str]:
    """Returns those of a dataclass's fields that differ from their defaults.

    Empty values, such as None, False and [], all count as the same.
    """

    def differs(name: str) -> bool:
        value = getattr(arguments, name)
        default = getattr(type(arguments), name, None)
        return value is not default and bool(value or default) and value != default

    return [name for name in names if differs(name)]


def refuse_unknown(given: Iterable[str], valid: Iterable[str], owner: str) -> None:
    """Refuses every name that is not valid, with the one that it misspells or with the choices."""
    known = set(valid) - {"self"}
    if len(known) <= MOST_CHOICES_LISTED:
        choices = f" It has {', '.join(sorted(known))}."
    else:
        choices = " Its help() lists the settings."
    refusals = Refusals()
    for name in sorted(set(given) - known):
        hint = f" {OTHER_WAYS[name]}" if name in OTHER_WAYS else did_you_mean(name, known)
        refusals.add(f"{owner} has no setting {name!r}.{hint or choices}")
    refusals.raise_all()


def refuse_unsupported(values: Mapping[str, object], remedies: Mapping[str, str]) -> None:
    """Refuses every name in `remedies` that is set to anything true."""
    refusals = Refusals()
    for name, remedy in remedies.items():
        if values.get(name):
            refusals.add(f"{name} is not supported. {remedy}")
    refusals.raise_all()


def refuse_keywords(
    keywords: Mapping[str, object], valid: Iterable[str], unsupported: Mapping[str, str], owner: str
) -> None:
    """Refuses the unknown keywords and the unsupported ones together."""
    refusals = Refusals()
    with refusals.collecting():
        refuse_unknown(keywords, valid, owner)
    with refusals.collecting():
        refuse_unsupported(keywords, unsupported)
    refusals.raise_all()


def check_choices(
    arguments: object, choices: Mapping[str, Mapping[str, object]], refusals: Refusals
) -> None:
    """Adds a refusal for each field whose value is not among its choices."""
    for name, meanings in choices.items():
        with refusals.collecting():
            one_of(name, getattr(arguments, name), meanings)


def one_of(name: str, value: str, meanings: Mapping[str, Meaning]) -> Meaning:
    """Returns what a setting's value means, and refuses a value that is not among the choices."""
    choices = list(meanings)  # a wrong value may not be hashable
    if value not in choices:
        hint = did_you_mean(str(value), choices)
        raise UserError(f"{name} is {value!r}: expected {', '.join(choices)}.{hint}")
    return meanings[value]
