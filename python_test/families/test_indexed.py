"""Indexed attention, streams and n-grams: their memory, and their results in rows and on meshes."""

import json
import re

import jax
import numpy as np
import pytest
from transformers import AutoTokenizer

import easydel_like
from easydel_like import LanguageModel, UserError
from easydel_like.models.config import config_from_dict
from families.one_device import open_on_one_device
from families.store import IDS, KEPT_COLUMNS, keywords_of, stored_logits, write_case
from support import EOS, LORA, figures, job_keys, tensors_in, write_tokenizer

INDEXED = ["qwen4_moe_text", "glm_moe_dsa"]


def lowered_gradient(name, length, **fields):
    model = LanguageModel(config_from_dict(keywords_of(name) | fields))
    params = jax.eval_shape(model.init_params)
    gradient = jax.grad(lambda params, ids: model(ids, params=params).logits.sum())
    return jax.jit(gradient).lower(params, np.zeros((1, length), np.int32)).as_text()


def keys_for(folder, name, **keys):
    write_tokenizer(base := write_case(folder / "base", name))
    return job_keys(folder, base, **keys)


@pytest.mark.parametrize("name", INDEXED)
def test_no_array_has_a_value_for_each_query_and_key(name):
    length = 2**17
    text = lowered_gradient(name, length)
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    largest = max(np.prod([int(size) for size in shape[:-1].split("x")]) for shape in shapes)
    assert "top_k" in text
    assert largest < length**2 / 50


def test_within_the_budget_nothing_is_chosen():
    assert "top_k" not in lowered_gradient("glm_moe_dsa", 64, index_topk=64)


@pytest.mark.slow
@pytest.mark.parametrize("name", INDEXED)
def test_a_packed_example_is_read_as_it_is_alone(tmp_path, name):
    """The example before it has 23 tokens, so its blocks do not line up with the row's."""
    model, params = open_on_one_device(write_case(tmp_path / "base", name))
    ids = np.concatenate([IDS[:, -23:], IDS], axis=1)
    logits = model(ids, [[1] * 23 + [2] * IDS.size], params=params).logits[:, 23:]
    np.testing.assert_allclose(logits[KEPT_COLUMNS], stored_logits(name), atol=2e-4)


@pytest.mark.slow
def test_a_ring_trains_as_replicas_do_and_the_indexer_is_not_decayed(tmp_path):
    keys = keys_for(tmp_path, "qwen4_text", weight_decay=0.5, max_steps=2, sample_packing=True)
    ring = easydel_like.train(keys, sharding_array=[1, 2, 2, 2])
    plain = easydel_like.train(keys, sharding_array=[8, 1, 1, 1], output_dir=str(tmp_path / "two"))
    for name in ("loss", "grad_norm"):
        assert figures(ring.history, name) == pytest.approx(figures(plain.history, name), rel=1e-3)
    before, after = tensors_in(tmp_path / "base"), tensors_in(tmp_path / "out")
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".indexer." in name} != set()


@pytest.mark.slow
def test_answers_that_share_a_prompt_choose_as_they_do_apart(tmp_path):
    pair = {
        "prompt": "What follows seventeen? ",
        "chosen": "It is eighteen.",
        "rejected": "Twelve.",
    }
    keys = keys_for(tmp_path, "glm_moe_dsa", **LORA, rl="dpo", sequence_len=64, datasets=[])
    shared = easydel_like.evaluate(keys, test_datasets=[{"data": [pair]}])["eval_logps/rejected"]

    encode = AutoTokenizer.from_pretrained(tmp_path / "base").encode
    prompt, answer = encode(pair["prompt"]), [*encode(pair["rejected"]), EOS]
    logits = open_on_one_device(tmp_path / "base").logits([prompt + answer])[0, len(prompt) - 1 :]
    alone = jax.nn.log_softmax(logits)[np.arange(len(answer)), answer]
    assert shared == pytest.approx(float(alone.sum()), rel=1e-5)


def test_a_new_end_token_is_exported_after_the_one_that_the_hash_reads():
    config = config_from_dict(keywords_of("qwen4_moe_text"))  # its end tokens are 4 and 257
    assert config.exported_token_ids({"eos_token_id": 259}) == {"eos_token_id": [4, 259]}
    wrapped = config_from_dict(keywords_of("qwen4_moe"))  # its outer config has only 257
    assert wrapped.architecture().blocks[0].ngrams.end_token == 4


def test_an_unknown_type_is_refused_with_the_nearest(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "minimax_m3"}))
    with pytest.raises(UserError, match=r"nearest.* 'minimax_m2'"):
        easydel_like.load_model(tmp_path)
