import pytest

from data.data_helpers import (
    TEMPLATE,
    calling,
    changed,
    dialogue,
    make_tokenizer,
    run,
    template_with,
    tool_chat,
    write_rows,
)

CHAT = dialogue("a", "b")
CALLING = calling("call.function.arguments | tojson")
SYSTEM = {"role": "system", "content": "# a"}
WITH_SYSTEM = {"messages": [SYSTEM, *CHAT["messages"]]}


@pytest.mark.parametrize(
    ("row", "template", "named"),
    [
        (CHAT | {"images": ["cat.png"]}, TEMPLATE, "column 'images'"),
        ({"prompt": "a", "completion": "b", "label": False}, TEMPLATE, "column 'label'"),
        ({"instruction": "a", "output": "b", "history": [["c", "d"]]}, TEMPLATE, "'history'"),
        ({"input_ids": [1, 2], "position_ids": [0, 1]}, TEMPLATE, "column 'position_ids'"),
        ({"segments": [{"text": "ab", "label": True, "w": 2}]}, TEMPLATE, "'w' of a segment"),
        (WITH_SYSTEM | {"system": "another"}, TEMPLATE, "column 'system'"),
        (WITH_SYSTEM, TEMPLATE.replace("messages", "messages if turn.role != 'system'"), "system"),
        (changed(CHAT, 0, name="a"), TEMPLATE, "message field 'name'"),
        (changed(CHAT, 1, reasoning_content="a"), TEMPLATE, "reasoning_content"),
        (changed(CHAT, 1, score=0.5), TEMPLATE, "message field 'score'"),
        (changed(CHAT, 0, content=[{"text": "a", "lang": "en"}]), TEMPLATE, "'lang' of a text"),
        (CHAT | {"chat_template_kwargs": {"mood": "glad"}}, TEMPLATE, "variable 'mood'"),
        (CHAT | {"functions": [{"name": "add"}]}, TEMPLATE, "tool schemas"),
        (
            dialogue("a", "b (aside) c"),
            template_with("{{ turn.content | replace('(aside)', '') }}"),
            "text of an assistant turn",
        ),
        (
            changed(tool_chat({}), 1, content="sum"),
            CALLING.replace("{{ turn.content }}", "{{ turn.content if not turn.tool_calls }}"),
            "text beside a tool call",
        ),
        (tool_chat({"n": 3}), calling("''"), "an argument"),
    ],
)
def test_whatever_misses_the_tokens_is_named(row, template, named, messages):
    run([row], make_tokenizer(template))
    assert "do not reach the tokens" in messages.text
    assert named in messages.text


def test_one_warning_counts_rows_and_comes_again_from_the_cache(tmp_path, messages):
    named = changed(changed(CHAT, 0, name="x"), 1, name="y")
    path = write_rows(tmp_path / "rows.jsonl", [CHAT, named | {"id": 0}, CHAT | {"id": 1}])
    for _ in range(2):
        messages.clear()
        run(path, dataset_prepared_path=tmp_path / "cache")
        [warning] = {r.getMessage() for r in messages.records if r.levelname == "WARNING"}
        assert f"column 'id', in 2 rows (the first is {path}, line 2)" in warning
        assert f"field 'name', in 1 row ({path}, line 2)" in warning
    assert "come from" in messages.text


@pytest.mark.parametrize(
    ("row", "template"),
    [
        (CHAT | {"tools": None, "note": "", "images": []}, TEMPLATE),
        ({"Prompt": "<bos>a", "Completion": "b<eos>"}, TEMPLATE),
        ({"text": "<open>user:a<close>\n<open>assistant:b<close>"}, TEMPLATE),
        (WITH_SYSTEM | {"system": SYSTEM["content"]}, TEMPLATE),
        (changed(CHAT, 0, name="x"), template_with("{{ turn.name }}{{ turn.content }}")),
        (changed(tool_chat({"n": 'say "é"\n'}), 2, name="add", tool_call_id="1"), CALLING),
    ],
)
def test_a_row_that_loses_nothing_gets_no_warning(row, template, messages):
    run([row], make_tokenizer(template))
    assert not messages.text


@pytest.mark.parametrize(
    ("row", "doubt"),
    [
        (dialogue("a<close>", "b"), "special token such as '<close>'"),
        ({"text": "a<eos>b"}, "special token such as '<eos>'"),
        (dialogue(None, "b"), "a user turn has no content"),
        (dialogue("a", " "), "stop at once"),
    ],
)
def test_likely_mistakes_get_a_warning(row, doubt, messages):
    run([row])
    assert doubt in messages.text
    assert "row 1" in messages.text


def test_a_loss_flag_that_train_on_inputs_overrides_is_reported(messages):
    run([changed(CHAT, 1, weight=0)], train_on_inputs=True)
    assert "loss flag" in messages.text
