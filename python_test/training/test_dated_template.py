"""A template that writes the date keeps the run's first, for every method."""

from datetime import date

import pytest

import easydel_like
from support import TEMPLATE, job_keys

DATED = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
QUESTION = [{"role": "user", "content": "Q"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
ONLINE = {"rl": "grpo", "reward_funcs": ["online.judges.low_ids"], "max_completion_length": 4}
METHODS = {
    "sft": ({}, {"messages": QUESTION + YES}),
    "dpo": ({"rl": "dpo"}, {"prompt": QUESTION, "chosen": YES, "rejected": NO}),
    "grpo": (ONLINE, {"prompt": QUESTION}),
}


def keys_of(method, folder):
    keys, row = METHODS[method]
    data = [{"data": [row] * 8}]
    return job_keys(folder, chat_template_jinja=DATED, datasets=data, sequence_len=64, **keys)


def first_text(trainer):
    return trainer.tokenizer.decode(trainer.data.train[0].input_ids)


@pytest.mark.parametrize("method", METHODS)
def test_the_runs_date_is_written(method, tmp_path):
    trainer = easydel_like.Trainer(keys_of(method, tmp_path), chat_template_date="2025-06-30")
    assert first_text(trainer).startswith("30 Jun 2025<turn>user")


def test_a_run_resumes_on_another_day(tmp_path):
    keys = keys_of("sft", tmp_path) | {"save_strategy": "end"}
    easydel_like.train(keys, chat_template_date="2025-06-30", max_steps=1)
    trainer = easydel_like.Trainer(keys)
    assert trainer.config.chat_template_date >= date(2026, 1, 1)
    assert trainer.train(resume_from_checkpoint=True).step == 3
    assert first_text(trainer).startswith("30 Jun 2025")
