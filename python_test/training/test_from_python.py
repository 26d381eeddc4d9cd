"""One small run with noise, reset tokens and a trace, and what Python can then ask of it."""

import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import easydel_like
from easydel_core.noise import neftune
from easydel_like import UserError
from support import EOS, LORA, figures, job_keys, tensors_in, write_model, write_rows

DONE = 259
TABLE = "model.embed_tokens.weight"
CHATS = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}]}
    for n in range(10)
]


def blank(tensors):
    tensors[TABLE][DONE] = 0


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer = easydel_like.Trainer(
        job_keys(folder, write_model(folder / "base", edit=blank), **LORA),
        datasets=[write_rows(folder / "chats.jsonl", CHATS[:8])],
        test_datasets=[folder / "chats.jsonl"],
        train_on_test_rows=True,
        eval_on_start=True,
        max_steps=2,
        warmup_steps=1,  # the first update has a rate of 0
        embedding_lr_scale=1e-6,
        neftune_noise_alpha=5,
        fix_untrained_tokens=[EOS],
        profiler_steps=1,
        profiler_steps_start=1,
    )
    trainer.train()
    return trainer


def test_noise_is_uniform_within_the_bound_of_each_examples_length():
    lengths = jnp.array([[4] * 200, [100] * 200])
    noise = neftune(jnp.zeros((2, 200, 64)), jnp.arange(400).reshape(2, 200), lengths, 8)
    for draws, bound in zip(np.asarray(noise), (8 / 16, 8 / 80), strict=True):
        quantiles = np.quantile(draws / bound, [0, 0.25, 0.5, 0.75, 1])
        np.testing.assert_allclose(quantiles, [-1, -0.5, 0, 0.5, 1], atol=0.03)


def test_noise_is_in_training_alone(trainer):
    """Both updates see the first weights and the very examples that are evaluated."""
    losses = [trainer.history[0]["eval_loss"], *figures(trainer.history)]
    assert np.diff(sorted(losses)).min() > 1e-4
    assert trainer.evaluate()["eval_loss"] == trainer.history[-1]["eval_loss"]


def test_untrained_and_named_tokens_start_at_the_mean_of_the_others(trainer):
    base, saved = tensors_in(trainer.config.base_model), tensors_in(trainer.config.output_dir)
    for name, ids in ((TABLE, [EOS, DONE]), ("lm_head.weight", [EOS])):
        module = name.removesuffix(".weight")
        rows = saved[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"]
        mean = np.delete(base[name], ids, axis=0).mean(0)
        np.testing.assert_allclose(rows, [mean] * len(ids), atol=1e-6)


def test_a_frozen_token_is_not_reset(tmp_path):
    keys = job_keys(tmp_path, fix_untrained_tokens=7, unfrozen_parameters=["model.embed[8:]"])
    with pytest.raises(UserError, match=r"\[7\] in model.embed_tokens, where they are not trained"):
        easydel_like.train(keys)


def test_the_trace_holds_the_step(trainer):
    folder = Path(trainer.config.output_dir) / "profile"
    [trace] = folder.glob("plugins/profile/*/*.trace.json.gz")
    assert b"train_step" in gzip.decompress(trace.read_bytes())


def test_log_probs_add_up_to_the_evaluation_loss(trainer):
    tuned = easydel_like.load_model(trainer.config.output_dir)
    each = [tuned.log_probs(f"{n}?", f"{n}!<done>") for n in range(8)]
    assert -np.mean(each) == pytest.approx(trainer.history[-1]["eval_loss"], rel=1e-5)
    np.testing.assert_allclose(trainer.log_probs("0?", "0!<done>"), each[0], atol=1e-5)

    logits = trainer.logits(CHATS[0]["messages"][:1])
    assert logits.shape == (len("user: 0?assistant: ") + 3, 264)
    first = trainer.tokenizer.convert_tokens_to_ids("0")
    assert jax.nn.log_softmax(logits[-1])[first] == pytest.approx(each[0][0], abs=1e-5)
    with pytest.raises(UserError, match="For a batch of ids"):
        tuned.logits([[1, 2], [3, 4]])


def test_an_adapters_folder_is_enough_to_evaluate(trainer, tmp_path):
    folder, data = trainer.config.output_dir, trainer.config.datasets[0].path
    expected = pytest.approx(trainer.history[-1]["eval_loss"], rel=1e-5)
    assert easydel_like.evaluate(folder)["eval_loss"] == expected
    trainer.save(tmp_path / "bare")
    with pytest.raises(UserError, match="names no data"):
        easydel_like.evaluate(tmp_path / "bare")
    keys = {"test_datasets": data, "sequence_len": 32, "global_batch_size": 8}
    assert easydel_like.evaluate(tmp_path / "bare", **keys)["eval_loss"] == expected
