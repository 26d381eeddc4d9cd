"""An export's tokenizer keeps the base's class and files, and encodes as the run's did."""

import json

import pytest
import transformers

import easydel_like
from support import write_model


@pytest.fixture
def base(tmp_path):
    folder = write_model(tmp_path / "base")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["additional_special_tokens"] = ["<turn>", "<done>"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.model").write_bytes(b"stands for a SentencePiece model")
    return folder


def settings_in(folder):
    return json.loads((folder / "tokenizer_config.json").read_text())


def test_an_unchanged_tokenizer_is_exported_as_it_came(base, tmp_path):
    easydel_like.export(base, tmp_path / "out")
    assert settings_in(tmp_path / "out") == settings_in(base)
    for name in ("tokenizer.json", "tokenizer.model"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_added_tokens_and_a_new_template_replace_the_bases(base, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<stop>{% endfor %}"
    changes = {
        "special_tokens": {"eos_token": "<stop>"},
        "tokens": ["<new>"],
        "chat_template_jinja": template,
    }
    easydel_like.export(base, tmp_path / "out", **changes)
    settings = settings_in(tmp_path / "out")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["chat_template"] == template
    assert not isinstance(settings.get("extra_special_tokens"), list)
    assert (tmp_path / "out/tokenizer.model").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.eos_token_id == 260
    assert tokenizer.encode("<turn><new><stop>") == [258, 261, 260]


def test_what_only_transformers_5_reads_is_respelled(base, tmp_path):
    settings = settings_in(base) | {
        "tokenizer_class": "TokenizersBackend",
        "extra_special_tokens": ["<bos>"],
    }
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    if int(transformers.__version__.split(".")[0]) < 5:
        pytest.skip("transformers 4 cannot load the base")
    easydel_like.export(base, tmp_path / "out")
    settings = settings_in(tmp_path / "out")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["additional_special_tokens"] == ["<turn>", "<done>", "<bos>"]
    assert "extra_special_tokens" not in settings
