"""The YAML front end: axolotl's vocabulary, and what a mistake in it is told."""

import pytest
import yaml

from easydel_like import RunConfig, UserError, load_config
from easydel_like.assembly.resolving import resolve
from easydel_like.config import axolotl_keys
from easydel_like.step.dials import warmup_steps
from support import LORA, model_config

QLORA = """
base_model: org/model
model_type: LlamaForCausalLM
tokenizer_type: AutoTokenizer
plugins: [axolotl.integrations.liger.LigerPlugin]
liger_rope: true
load_in_8bit: false
load_in_4bit: true
adapter: qlora
lora_model_dir:
lora_r: 8
lora_alpha: 16
lora_target_modules:
lora_target_linear: true
lora_fan_in_fan_out:
datasets:
  - path: rows.jsonl
    type: alpaca
    train_on_split: train[:10%]
    shards:
optimizer: paged_adamw_32bit
learning_rate: 2e-4
bf16: auto
fp16:
s2_attention:
max_packed_sequence_len:
wandb_project:
evals_per_epoch: 0
gradient_checkpointing: unsloth
fsdp: [full_shard, auto_wrap]
fsdp_config:
  fsdp_offload_params: true
  fsdp_state_dict_type: FULL_STATE_DICT
special_tokens:
  pad_token: <pad>
  bos_token:
"""


def load(**keys):
    return load_config({"base_model": "org/model"} | keys)


def test_each_key_of_a_usual_config_is_honoured_or_noted_once(tmp_path, messages):
    (tmp_path / "job.yaml").write_text(QLORA)
    config = load_config(tmp_path / "job.yaml", lora_r=4)
    assert (config.quantization_bits, config.lora_r, config.optimizer, config.learning_rate) == (
        4,
        4,
        "adamw",
        2e-4,
    )
    assert (config.fsdp_offload_params, config.gradient_checkpointing, config.evals_per_epoch) == (
        True,
        True,
        None,
    )
    assert (config.special_tokens, config.datasets[0].split) == (
        {"pad_token": "<pad>"},
        "train[:10%]",
    )
    for name in (
        "model_type",
        "liger_rope",
        "LigerPlugin",
        "fsdp_state_dict_type",
        "paged_adamw_32bit",
    ):
        assert messages.text.count(name) == 1
    assert "lora_fan_in_fan_out" not in messages.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{max_seq_length: 2048}", {"sequence_len": 2048}),
        ("{max_seq_length: 64, sequence_len: 64}", {"sequence_len": 64}),
        (
            "{batch_size: 8, micro_batch_size: 2}",
            {"gradient_accumulation_steps": 4, "global_batch_size": None},
        ),
        ("{batch_size: 8, gradient_accumulation_steps: 2}", {"micro_batch_size": 4}),
        ("{max_steps: -1, saves_per_epoch: 0}", {"max_steps": None, "saves_per_epoch": None}),
        ("{save_strategy: no}", {"save_strategy": "no"}),
        ("{save_strategy: steps}", {"save_steps": 500}),
        ("{warmup_steps: 0.1}", {"warmup_ratio": 0.1, "warmup_steps": None}),
        ("{lr_scheduler: wsd, lr_scheduler_kwargs: {num_decay_steps: 7}}", {"decay_steps": 7}),
        ("{optimizer: sgd, optim_args: {momentum: 0.9}}", {"momentum": 0.9}),
        ("{training_time: 50min}", {"training_time": 3000}),
        ("{sharding_array: '1,1,4,4'}", {"sharding_array": (1, 1, 4, 4)}),
        (
            "{dp_replicate_size: 2, dp_shard_size: 4, tensor_parallel_size: 8}",
            {"sharding_array": (2, 4, 8, 1)},
        ),
        ("{context_parallel_size: 2}", {"sharding_array": (1, -1, 1, 2)}),
        ("{dp_shard_size: 8, sharding_array: auto}", {"sharding_array": "auto"}),
        (
            "{plugins: [a.ExpertParallelPlugin], expert_parallel_size: 2, dp_shard_size: 2}",
            {"sharding_array": (1, 4, 1, 1), "expert_parallel": True},
        ),
        (
            "{plugins: [a.LLMCompressorPlugin], llmcompressor: {recipe: {a_stage: {b: 1}}}}",
            {"recipe": "a_stage:\n  b: 1\n"},
        ),
        ("{learning_rate: 0.5, lr_scheduler_kwargs: {eta_min: 0.125}}", {"min_lr_ratio": 0.25}),
        ("{fp16: true, bf16: false}", {"bf16": True}),
        ("{use_dynamic_finetuning: true}", {"loss_type": "dft"}),
        ("{attn_mechanism: normal}", {"attn_mechanism": "vanilla"}),
        ("{chat_template: qwen3}", {"chat_template": "tokenizer_default"}),
    ],
)
def test_spellings(text, expected):
    assert load(**yaml.safe_load(text)).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, 30),
        ({"lr_scheduler": "constant"}, 0),
        ({"lr_scheduler": "constant", "warmup_steps": 5}, 5),
        ({"lr_scheduler": "constant_with_warmup", "warmup_steps": 5}, 5),
    ],
)
def test_warm_up_is_axolotls_and_survives_an_override(keys, steps):
    assert warmup_steps(load_config(load(**keys), seed=1), 1000) == steps


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ({"tokenizer_use_mistral_common": True}, "the checkpoint's own tokenizer"),
        ({"fp16": True}, "fp16 runs as bf16"),
        ({"lora_r": 8}, "lora_r (there is no adapter)"),
        ({"max_steps": 5, "num_epochs": 2}, "num_epochs (max_steps is set)"),
        (
            {"datasets": [{"path": "rows", "trust_remote_code": True}]},
            "trust_remote_code in datasets",
        ),
    ],
)
def test_a_key_that_another_overrules_is_noted(keys, note, messages):
    load(**keys)
    assert note in messages.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"learnig_rate": 0.003}, "Unknown key 'learnig_rate'. Did you mean 'learning_rate'"),
        ({"learnig_rate": None}, "Did you mean 'learning_rate'"),
        ({"datasets": [{"path": "rows", "feild": "x"}]}, "datasets.0.feild'. Did you mean 'field'"),
        ({"datasets": [{"type": "alpaca"}]}, "has no path"),
        ({"datasets": [{"path": "rows", "shards": 4}]}, "shards in datasets is not supported"),
        ({"datasets": [{"path": "rows", "type": "alpacca"}]}, "Did you mean 'alpaca'"),
        ({"base_model": None}, "base_model is missing"),
        ({"max_seq_length": 2048, "sequence_len": 1024}, "mean the same but differ"),
        ({"learning_rate": "fast"}, "learning_rate is 'fast'"),
        ({"micro_batch_size": True}, "micro_batch_size is True"),
        ({"micro_batch_size": 2, "global_batch_size": 8}, "both set"),
        ({"batch_size": 7, "micro_batch_size": 2}, "batch_size is 7"),
        ({"rl": "ppo"}, "rl is 'ppo': expected 'dpo'"),
        ({"lisa_n_layers": 4}, "list them in unfrozen_parameters"),
        ({"loss_fn": "x"}, "Unknown key 'loss_fn'. docs"),
        ({"sweep": "x"}, "Unknown key 'sweep'. docs"),
        ({"tensor_parallel_size": "two"}, "expected a count of devices"),
        ({"lr_scheduler_kwargs": {"eta_min": 1}}, "from 0 to learning_rate"),
        ({"loss_type": "dft", "z_loss": 0.1}, "z_loss goes with loss_type: nll"),
        (
            {"plugins": ["axolotl.integrations.spectrum.SpectrumPlugin"]},
            "SpectrumPlugin is not supported",
        ),
        ({"fsdp_config": {"fsdp_mystery": 1}}, "fsdp_config.fsdp_mystery"),
        ({"fsdp_config": "yes"}, "expected keys and values"),
        ({"adapter": "lora"}, "needs lora_r and lora_alpha"),
        ({"load_in_4bit": True}, "needs an adapter"),
        ({"training_time": "soon"}, "such as '50min'"),
    ],
)
def test_mistakes_name_the_key(keys, message):
    with pytest.raises(UserError, match=message):
        load(**keys)


def test_every_broken_rule_between_keys_is_named_at_once():
    keys = {
        "warmup_steps": 5,
        "warmup_ratio": 0.1,
        "micro_batch_size": 2,
        "global_batch_size": 8,
        "eval_strategy": "steps",
        "load_in_4bit": True,
        "merge_lora": True,
    }
    named = ["warmup_steps", "micro_batch_size", "eval_strategy", "load_in_4bit", "merge_lora"]
    for make in (load, load().replace):
        with pytest.raises(UserError) as caught:
            make(**keys)
        assert [line.split()[0] for line in str(caught.value).splitlines()] == named


def test_a_mistake_in_a_file_names_the_file(tmp_path):
    (tmp_path / "job.yaml").write_text("base_model: org/model\nsequence_len: 1\n")
    with pytest.raises(UserError, match=r"job\.yaml: sequence_len is 1"):
        load_config(tmp_path / "job.yaml")


def test_streaming_reaches_each_entry_that_does_not_choose():
    config = load(streaming=True, datasets=["org/a", {"path": "org/b", "streaming": False}])
    assert [entry.streaming for entry in config.datasets] == [True, False]


def test_a_pretraining_dataset_is_a_stream_of_text():
    given = {"path": "org/web", "type": "pretrain", "text_column": "body"}
    [entry] = load(pretraining_dataset=[given], max_steps=9).datasets
    assert (entry.type, entry.field, entry.streaming) == ("completion", "body", True)
    with pytest.raises(UserError, match="Set max_steps"):
        load(pretraining_dataset="org/web")


def test_the_runs_template_variables_and_a_field_of_reasoning_reach_the_entry():
    given = {"path": "org/a", "field_thinking": "why", "chat_template_kwargs": {"a": 1}}
    [entry] = load(datasets=[given], chat_template_kwargs={"a": 0, "b": 2}).datasets
    assert entry.chat_template_kwargs == {"a": 1, "b": 2}
    assert entry.message_property_mappings == {"reasoning_content": "why"}


@pytest.mark.parametrize(("keys", "rows"), [({}, 288), (LORA, 264)])
def test_embeddings_grow_to_a_multiple_of_32_where_they_are_saved(keys, rows):
    config = load(resize_token_embeddings_to_32x=True, **keys)
    assert resolve(config, model_config()).spec.arch.vocab_size == rows


def test_no_key_has_two_fates():
    tables = [
        axolotl_keys.RENAMED,
        axolotl_keys.NO_EFFECT,
        axolotl_keys.UNSUPPORTED,
        axolotl_keys.DERIVED,
    ]
    names = [name for table in (*tables, RunConfig.model_fields) for name in table]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("indices", [None, [], [1, 2], {"embed_tokens": [1]}])
def test_trainable_token_indices_keep_none_and_empty_apart(indices):
    adapter = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
    config = load_config(base_model="any", peft_trainable_token_indices=indices, **adapter)
    assert config.peft_trainable_token_indices == indices
