"""Prompts on their way to the sampler and the rewards. Nothing here compiles."""

import sys
import types
from decimal import Decimal

import pytest

from easydel_like import Trainer, UserError, load_config
from easydel_like.config import TaskSpec
from easydel_like.sampling.sampler import Completion
from support import job_keys, write_model, write_rows, write_tokenizer

ROWS = [{"question": f"Say {n}", "answer": n, "level": 1} for n in range(4)]


def first(completions, answer, **_):
    return [1] * len(completions)


def trainer_for(folder, *entries, **keys):
    own = {"rl": "grpo", "reward_funcs": [first], "num_generations": 4, "sequence_len": 64}
    own |= {"datasets": list(entries or [{"data": ROWS}]), "max_completion_length": 8}
    return Trainer(job_keys(folder, **own | keys))


def transformed(folder, monkeypatch, make):
    monkeypatch.setitem(sys.modules, "transforms", types.SimpleNamespace(make=make))
    return trainer_for(folder, {"data": ROWS, "type": "transforms.make"}).data.train.group(0).row


def ask(row):
    return {"prompt": row["question"] + "!", "answer": "a"}


@pytest.mark.parametrize(
    ("made", "columns"),
    [
        (ask, {"question", "level"}),
        ((lambda row, tokenizer: ask(row), {"remove_columns": "question"}), {"level"}),
        ((ask, {"remove_columns": "__all__"}), set()),
    ],
)
def test_a_transform_is_called_as_axolotl_calls_it(tmp_path, monkeypatch, made, columns):
    row = transformed(tmp_path, monkeypatch, lambda cfg: made)
    assert row.prompt == "Say 0!"
    assert set(row.columns) == {"prompt", "answer", *columns}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ask, "raised TypeError"),
        (lambda cfg: None, "returned None"),
        (lambda cfg: (ask, {"batched": True}), "sets batched"),
    ],
)
def test_a_wrong_transform_is_refused(tmp_path, monkeypatch, make, message):
    with pytest.raises(UserError, match=f"transforms.make {message}"):
        transformed(tmp_path, monkeypatch, make)


def test_a_sample_has_every_entrys_columns_and_keeps_its_stop_string(tmp_path):
    entries = [{"data": [{"prompt": "Hi"}]}, {"data": ROWS}]
    trainer = trainer_for(tmp_path, *entries, stop_strings=["</a>"])
    ids = trainer.tokenizer.encode("<a>4</a>")
    rollouts = trainer._run.setup.rollouts
    prompt = rollouts._prompt_of(trainer.data.train.group(0))
    sampler = types.SimpleNamespace(complete=lambda *_: [Completion(ids, [0.0] * len(ids), True)])
    (sample,) = rollouts._player(sampler, {}, [prompt], [0]).samples
    assert sample.completion == "<a>4</a>"
    assert sample.row.columns == {"prompt": "Hi", "question": None, "answer": None, "level": None}


def test_chats_are_known_though_an_answer_opens_otherwise_than_a_prompt_ends(tmp_path):
    template = (
        "{% for m in messages %}<turn>{{ m.role }}<final>{{ m.content }}<done>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant{% endif %}"
    )
    write_tokenizer(write_model(tmp_path / "base"), template)
    trainer = trainer_for(tmp_path, {"data": ROWS, "type": "chat_template"})
    assert trainer._run.setup.assembly.assets.is_chat is True


def test_settings_that_prompts_cannot_follow_are_noted_or_refused(tmp_path, messages):
    trainer_for(tmp_path, {"data": ROWS, "chat_template_kwargs": {"enable_thinking": False}})
    assert "chat_template_kwargs" in messages.text
    with pytest.raises(UserError, match="row 1: it has 60 tokens"):
        trainer_for(tmp_path, {"data": [{"prompt": "a" * 60}]}, excess_length_strategy="raise")


def test_a_task_beyond_the_models_positions_is_refused_before_training(tmp_path):
    task = {"path": write_rows(tmp_path / "quiz.jsonl", ROWS), "metric": "exact_match"}
    keys = job_keys(tmp_path, write_model(tmp_path / "gpt2", "gpt2", n_positions=64))
    with pytest.raises(UserError, match="exceed the model's 64 positions"):
        Trainer(keys, eval_tasks=[task])


@pytest.mark.parametrize(
    ("keys", "column"),
    [({}, "context"), ({"pattern": "a"}, None), ({"pattern": "a", "field_context": "q"}, "q")],
)
def test_a_stored_task_reads_the_same_column(keys, column):
    stored = TaskSpec(path="quiz.jsonl", **keys).model_dump(mode="json")
    assert load_config(base_model="x", eval_tasks=[stored]).eval_tasks[0].field_context == column


def test_prompts_and_their_columns_come_back_from_the_cache(tmp_path, messages):
    entry = {"path": write_rows(tmp_path / "prompts.jsonl", ROWS), "type": "chat_template"}
    first, again = (
        trainer_for(tmp_path, entry, dataset_prepared_path=str(tmp_path / "cache")).data
        for _ in range(2)
    )
    assert "come from" in messages.text and first.fingerprint == again.fingerprint
    row = again.train.group(1).row
    assert (row.columns, row.prompt) == (ROWS[1], [{"role": "user", "content": "Say 1"}])


def test_a_column_that_json_cannot_hold_reaches_the_rewards_as_it_is(tmp_path):
    rows = [{"prompt": f"{n}", "answer": (n, Decimal(n))} for n in range(4)]
    assert trainer_for(tmp_path, {"data": rows}).data.train.group(3).row.columns == rows[3]
