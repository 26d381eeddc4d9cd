import json

import pytest
import transformers

from data.data_helpers import TEMPLATE, dialogue, learnt, make_tokenizer, run
from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.data import MissingTokenizer, load_tokenizer, preview

CHAT = dialogue("q", "a", "r", "b") | {"system": "s"}
NAMED = {
    "chatml": (
        "<|im_start|>system\ns<|im_end|>\n<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n"
        "<|im_start|>user\nr<|im_end|>\n<|im_start|>assistant\n⟦b<|im_end|>⟧\n"
    ),
    "llama3": (
        "<bos>{system}s<|eot_id|>{user}q<|eot_id|>{assistant}⟦a<|eot_id|>⟧{user}r<|eot_id|>{assistant}⟦b<|eot_id|>⟧"
    ).format(
        **{
            role: f"<|start_header_id|>{role}<|end_header_id|>\n\n"
            for role in ("system", "user", "assistant")
        }
    ),
    "gemma": (
        "<bos><start_of_turn>user\ns\n\nq<end_of_turn>\n<start_of_turn>model\n⟦a<end_of_turn>⟧\n"
        "<start_of_turn>user\nr<end_of_turn>\n<start_of_turn>model\n⟦b<end_of_turn>⟧\n"
    ),
    "phi_3": (
        "<bos><|system|>\ns<|end|>\n<|user|>\nq<|end|>\n<|assistant|>\n⟦a<|end|>⟧\n"
        "<|user|>\nr<|end|>\n<|assistant|>\n⟦b<|end|>⟧\n"
    ),
    "mistral": "<bos>[INST] s\n\nq [/INST]⟦ a<eos>⟧[INST] r [/INST]⟦ b<eos>⟧",
    "alpaca": (
        "<bos>s\n\n### Instruction:\nq\n\n### Response:\n⟦a<eos>⟧\n\n"
        "### Instruction:\nr\n\n### Response:\n⟦b<eos>⟧"
    ),
}


def loaded(tokenizer=None, base_model="unused", **settings):
    return load_tokenizer(load_config(base_model=base_model, **settings), tokenizer)


@pytest.mark.parametrize("name", NAMED)
def test_named_templates(name):
    tokenizer = make_tokenizer(markers=["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"])
    assert learnt([CHAT], tokenizer, chat_template=name) == [NAMED[name]]


def test_the_choice_of_template(tmp_path):
    (tmp_path / "mine.jinja").write_text("{{ messages }}", encoding="utf-16")
    own, bare, fallback = (
        make_tokenizer(),
        make_tokenizer(None),
        "tokenizer_default_fallback_chatml",
    )
    assert loaded(own, chat_template=fallback).chat_template == TEMPLATE
    assert "<|im_start|>" in loaded(bare, chat_template=fallback).chat_template
    assert (
        "[INST]" in loaded(own, datasets=[{"path": "a", "chat_template": "mistral"}]).chat_template
    )
    mine = loaded(own, chat_template="jinja", chat_template_jinja=tmp_path / "mine.jinja")
    assert (mine.chat_template, own.chat_template) == ("{{ messages }}", TEMPLATE)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"chat_template": "chatlm"}, "Did you mean 'chatml'"),
        ({"chat_template": "jinja"}, "chat_template_jinja"),
        (
            {"chat_template": "gemma", "datasets": [{"path": "a", "chat_template": "chatml"}]},
            "different chat templates",
        ),
        ({"special_tokens": {"eos": "x"}}, "special_tokens.eos"),
        ({"eot_tokens": ["<unheard>"]}, "not one token"),
    ],
)
def test_wrong_settings_are_refused(settings, cause):
    with pytest.raises(UserError, match=cause):
        loaded(make_tokenizer(), **settings)


def test_new_tokens_are_trained_and_saved(tmp_path):
    original = make_tokenizer()
    special = {"bos_token": "<go>", "eos_token": "<halt>", "additional_special_tokens": ["<tag>"]}
    data, tokenizer = run(
        ["<tag>word"], original, special_tokens=special, tokens=["word"], chat_template="chatml"
    )
    first = len(original)
    assert data.train[0].input_ids.tolist() == [first, first + 2, first + 3, first + 1]
    assert data.end_of_turn_ids == [first + 1]
    tokenizer.save_pretrained(tmp_path)
    again = loaded(base_model=tmp_path)
    assert again.encode("<tag>word<halt>") == data.train[0].input_ids.tolist()
    assert (again.eos_token, again.chat_template) == ("<halt>", tokenizer.chat_template)


def test_saved_truncation_and_padding_do_not_apply():
    tokenizer = make_tokenizer()
    tokenizer(["abc", "d"], truncation=True, max_length=2, padding="max_length")
    assert learnt(["abcdef", "g"], tokenizer) == ["<bos>⟦abcdef<eos>⟧", "<bos>⟦g<eos>⟧"]


def test_a_folder_without_a_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(MissingTokenizer):
        loaded(base_model=tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    with pytest.raises(UserError, match="cannot be loaded"):
        loaded(base_model=tmp_path)


def test_a_sentencepiece_model_alone(tmp_path):
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat on the mat", "the dog ran to the cat"] * 5),
            model_writer=model,
            vocab_size=290,
            model_type="bpe",
            byte_fallback=True,
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    data, tokenizer = run(
        [{"prompt": "the cat", "completion": " sat on"}], loaded(base_model=tmp_path)
    )
    reference = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert data.train[0].input_ids.tolist() == reference.encode(
        "the cat sat on", add_bos=True, add_eos=True
    )
    assert preview(data.train[0], tokenizer, colour=False).endswith("the cat« sat on</s>»")


def test_a_tokenizer_without_offsets():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    expected = "[INST] q [/INST]⟦ é</s>⟧[INST] r [/INST]⟦ b</s>⟧"
    assert not tokenizer.is_fast
    found = learnt([dialogue("q", "é", "r", "b")], tokenizer, chat_template="mistral")
    assert found == [expected]
