"""What the model card shows, and that its snippet gives a model that stops."""

import re

import pytest
import yaml

import easydel_like
from easydel_like.reporting.model_card import model_card
from support import LORA, job_keys, write_rows


def test_markup_in_paths_is_shown_and_not_obeyed():
    config = easydel_like.RunConfig(
        base_model="/models/`a`<img src=x>", datasets=[{"path": "my_data|[b](c)\n# _d_.jsonl"}]
    )
    card = model_card(config, None, {}, is_adapter=False)
    assert r"version of \`a\`\<img src=x\>, trained" in card
    assert r"| data | my_data\|\[b\](c) # \_d\_.jsonl |" in card


@pytest.mark.parametrize(
    ("tag", "expected"),
    [("dpo", ["easydel-like", "dpo", "lora"]), (None, ["easydel-like", "lora"])],
)
def test_the_tags_name_the_objective(tag, expected):
    config = easydel_like.load_config(base_model="base", **LORA)
    card = model_card(config, None, {}, is_adapter=True, objective_tag=tag)
    assert yaml.safe_load(card.split("---")[1])["tags"] == expected


@pytest.mark.reference
@pytest.mark.parametrize(
    "adapter", [LORA | {"lora_modules_to_save": ["lm_head"]}, {}], ids=["adapter", "model"]
)
def test_the_snippet_answers_and_stops_at_the_end_of_the_turn(tmp_path, capsys, adapter):
    chat = {
        "messages": [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hi"}]
    }
    data = [{"path": write_rows(tmp_path / "chat.jsonl", [chat])}]
    easydel_like.train(
        job_keys(tmp_path, datasets=data, max_steps=30, learning_rate=0.02, **adapter)
    )
    snippet = re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[1]
    capsys.readouterr()
    names = {}
    exec(snippet.replace("path/to/this/folder", str(tmp_path / "out")), names)
    assert capsys.readouterr().out == "Hi\n"
    assert len(names["ids"]) == 3
