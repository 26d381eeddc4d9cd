"""Describes a learner's model from its keys, with no data to say what it will be trained on."""

import dataclasses
from datetime import date

from easydel_core.lora import Tree
from easydel_like.assembly.assembly import Assembly, assemble
from easydel_like.config import RunConfig
from easydel_like.config.schema import OutputKeys
from easydel_like.config.tools import CODE_KEYS
from easydel_like.console import note_no_effect
from easydel_like.data import Examples, Tokenizer, prepare
from easydel_like.learner.token_choice import with_untrained_tokens
from easydel_like.models.config import PretrainedConfig
from easydel_like.runtime.hosts import from_all_hosts, require_agreement, together

# Paths may differ, since what they hold is compared.
MAY_DIFFER = {
    "output_dir",
    "dataset_prepared_path",
    "base_model",
    "datasets",
    "test_datasets",
    "lora_model_dir",
    "ref_model",
    "teacher_model",
    "training_time",
}
LOOP_KEYS = {
    *OutputKeys.model_fields.keys() - {"overwrite_output_dir", "export_dtype"},
    *("datasets", "test_datasets", "val_set_size", "eval_tasks", "eval_steps", "shuffle"),
    *("max_steps", "num_epochs", "lr_scheduler", "warmup_steps", "warmup_ratio", "reward_funcs"),
    *CODE_KEYS,
}
A_CHAT = {"messages": [{"role": role, "content": "."} for role in ("user", "assistant")]}


def agreed(config: RunConfig) -> RunConfig:
    """Returns the configuration with the run's date, or refuses if the hosts' settings differ."""
    if config.chat_template_date is None:  # hosts may lie on either side of midnight
        today = date.fromordinal(from_all_hosts(date.today().toordinal())[0])
        config = config.replace(chat_template_date=today)
    require_agreement(config.model_dump(mode="json", exclude=MAY_DIFFER))
    return config


def assembly_for_own_loop(
    config: RunConfig, model: PretrainedConfig | None, params: Tree, tokenizer: Tokenizer | None
) -> Assembly:
    """Returns the model. With a template of the user's, it learns that one's tokens and stops."""
    idle = sorted(config.model_fields_set & LOOP_KEYS)
    note_no_effect(f"{key} (your loop decides that)" for key in idle)
    config = config.replace(precompute_ref_log_probs=False)
    assembly = together(assemble, agreed(config), model, params, tokenizer)
    assembly = assembly.to_be_trained("own loop")
    assets = dataclasses.replace(assembly.assets, today=assembly.config.chat_template_date)
    examples = Examples([])
    if config.chat_template or config.chat_template_jinja:
        keys = config.model_dump(include={"base_model", "eot_tokens"})
        probe = RunConfig(**keys, datasets=[{"data": [A_CHAT]}], sequence_len=2**14)  # type: ignore[list-item]
        data = prepare(probe, assets.tokenizer, assembly.spec.arch.vocab_size)
        assets = dataclasses.replace(assets.with_stop_ids(data.end_of_turn_ids), is_chat=True)
        examples = data.train
    return with_untrained_tokens(dataclasses.replace(assembly, assets=assets), examples, {})
