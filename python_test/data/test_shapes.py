import numpy as np
import pytest

from data.data_helpers import VOCAB_SIZE, dialogue, learnt, make_tokenizer, run
from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.data import Example, prepare, preview


def tokens(rows, entry=None, **settings):
    config = load_config(
        base_model="unused", datasets=[{"data": rows, **(entry or {})}], **settings
    )
    examples = prepare(config, None, VOCAB_SIZE).train
    return [(ids.tolist(), ids[supervised].tolist()) for ids, supervised, *_ in examples]


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("A: ", "b", "<bos>A:⟦ b<eos>⟧"),
        ("A:", " b", "<bos>A:⟦ b<eos>⟧"),
        ("A: ", " c", "<bos>A: ⟦ c<eos>⟧"),
        ("é", "😀", "<bos>é⟦😀<eos>⟧"),
        ("q", "", "<bos>q⟦<eos>⟧"),
        ("<bos>q", "a<eos>", "<bos>q⟦a<eos>⟧"),
        ("q", 7, "<bos>q⟦7<eos>⟧"),
    ],
)
def test_prompt_and_completion_are_tokenised_as_one_text(prompt, completion, expected):
    tokenizer = make_tokenizer(merges=[("Ġ", "b")])
    assert learnt([{"prompt": prompt, "completion": completion}], tokenizer) == [expected]


@pytest.mark.parametrize(
    ("adds", "expected"), [("$A", "h⟦i<eos>⟧"), ("<bos> $A <eos>", "<bos>⟦hi<eos>⟧")]
)
def test_text_gets_one_eos_and_bos_only_where_the_tokenizer_adds_it(adds, expected):
    assert learnt(["hi"], make_tokenizer(adds=adds)) == [expected]


def test_a_named_text_column_without_eos():
    assert learnt([{"body": "hi"}], entry={"field": "body", "append_eos": False}) == ["<bos>⟦hi⟧"]


def test_alpaca_outranks_a_text_column_and_tokenises_the_output_apart():
    rows = [
        {"instruction": "I", "input": given, "output": "b", "text": "unused"} for given in ("", "X")
    ]
    bare, full = learnt(rows, make_tokenizer(merges=[("Ċ", "b")]))
    assert "paired with an input" not in bare
    assert bare.endswith("completes the request.\n\n### Instruction:\nI\n\n### Response:\n⟦b<eos>⟧")
    assert "paired with an input" in full
    assert full.endswith("### Instruction:\nI\n\n### Input:\nX\n\n### Response:\n⟦b<eos>⟧")


@pytest.mark.parametrize(
    ("mapping", "prompt"),
    [
        ({}, "{why} "),
        ({"field_input": "hint"}, "{why} h "),
        (
            {"format": "Q: {instruction}\nA:", "system_prompt": "Be brief. "},
            "Be brief. Q: {why}\nA:",
        ),
    ],
)
def test_a_mapping_of_columns(mapping, prompt):
    entry = {"type": {"field_instruction": "q", "field_output": "a", **mapping}}
    assert learnt([{"q": "{why}", "a": "so", "hint": "h"}], entry=entry) == [
        f"<bos>{prompt}⟦so<eos>⟧"
    ]


def test_segments_are_supervised_as_labelled():
    segments = [
        {"text": "<bos>a", "label": False},
        {"text": "b", "label": True},
        {"text": "c", "label": False},
    ]
    assert learnt([{"segments": segments}]) == ["<bos>a⟦b⟧c"]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda row: row["x"] * 2, ["<bos>⟦kk<eos>⟧"]),
        (lambda row: [row["x"], "m"], ["<bos>⟦k<eos>⟧", "<bos>⟦m<eos>⟧"]),
        (lambda row: {"prompt": "p", "completion": row["x"]}, ["<bos>p⟦k<eos>⟧"]),
    ],
)
def test_a_formatting_function(function, expected):
    assert learnt([{"x": "k"}], entry={"formatting_func": function}) == expected


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_response_template(as_ids):
    def marker(text):
        return make_tokenizer().encode(text, add_special_tokens=False) if as_ids else text

    rows, entry = ["Q:a A:b Q:c A:d", "no answer"], {"response_template": marker("A:")}
    assert learnt(rows, entry=entry) == ["<bos>Q:a A:b Q:c A:⟦d<eos>⟧"]
    assert learnt(rows, entry=entry | {"instruction_template": marker("Q:")}) == [
        "<bos>Q:a A:⟦b ⟧Q:c A:⟦d<eos>⟧"
    ]
    assert run(rows, entry=entry)[0].counts.dropped == {"without response_template": 1}


def test_padding_is_stripped_by_the_mask_and_never_by_id():
    rows = [
        {"input_ids": [5, 6, 2, 2], "attention_mask": [1, 1, 1, 0]},
        {
            "input_ids": np.array([2, 2, 5, 2]),
            "attention_mask": [0, 0, 1, 1],
            "labels": [-100, -100, 5, 2],
        },
    ]
    assert tokens(rows) == [([5, 6, 2], [6, 2]), ([5, 2], [2])]


@pytest.mark.parametrize(
    "mask",
    [
        {"labels": [-100, -100, 0, 9]},
        {"completion_mask": [0, 0, 1, 1]},
        {"assistant_masks": [0, 0, 1, 1]},
    ],
)
def test_given_masks_and_token_zero(mask):
    rows = [{"input_ids": [7, 8, 0, 9], **mask}]
    assert tokens(rows) == [([7, 8, 0, 9], [0, 9])]
    assert tokens(rows, ignore_token_zero=True) == [([7, 8, 0, 9], [9])]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 5000]}, "5000 is outside the model's vocabulary"),
        ({"input_ids": [1, -1]}, "-1 is outside"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [1, 2, 3], "labels": [1, 2]}, "labels has 2 items"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "zeros between"),
        ({"prompt": "a", "completion": None}, "completion is null"),
        ({"prompt": "a", "completion": 1.50}, "Put it in quotes"),
        ({"ask": "a", "reply": "b"}, "field_instruction: ask, field_output: reply"),
        ({"text": "\ud83d"}, "half of"),
    ],
)
def test_a_broken_row_is_named(row, cause):
    with pytest.raises(UserError, match=f"row 1: .*{cause}"):
        run([row])


def test_a_later_row_of_another_shape_is_an_error():
    with pytest.raises(UserError, match="row 2: there is no column 'completion'"):
        run([{"prompt": "a", "completion": "b"}, {"prompt": "a", "text": "b"}])


def test_text_needs_a_tokenizer_and_chats_a_template():
    with pytest.raises(UserError, match="no tokenizer"):
        tokens(["words"])
    with pytest.raises(UserError, match="Set chat_template"):
        run([dialogue("a", "b")], make_tokenizer(None))


def test_keys_that_do_not_apply_are_noted(messages):
    run(["words"], entry={"roles_to_train": ["user"], "delimiter": ";"})
    assert "No effect on the given data: delimiter" in messages.text
    assert "No effect on the given data: roles_to_train" in messages.text


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"type": "alpacca"}, "Did you mean 'alpaca'"),
        ({"type": {"field_outpt": "a"}}, "Did you mean 'field_output'"),
        ({"instruction_template": "Q"}, "needs response_template"),
        ({"encoding": "klingon"}, "an encoding"),
    ],
)
def test_a_wrong_entry_is_refused(entry, cause):
    with pytest.raises(UserError, match=cause):
        run(["words"], entry=entry)


def test_preview_marks_the_supervised_tokens():
    data, tokenizer = run([{"prompt": "é", "completion": "b"}])
    assert preview(data.train[0], tokenizer, colour=False) == "<bos>é«b<eos>»"
    assert "\x1b[1;32mb<eos>\x1b[0m" in preview(data.train[0], tokenizer, colour=True)
    assert (
        preview(Example(np.array([4, 5]), np.array([False, True])), None, colour=False) == "4« 5»"
    )
