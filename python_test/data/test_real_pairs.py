"""Pairs, rated answers and prompts in the forms that people have them."""

import json

import pytest

from data.data_helpers import BOT, USER, dialogue, learnt, make_tokenizer, marked, run
from easydel_like import UserError

Q = [{"role": "user", "content": "Q"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("yes", "no"))
TEXTS = {"chosen": "yes", "rejected": "no"}
ASKED = f"<bos>{USER}Q<close>\n{BOT}"
IN_TEMPLATE = [f"{ASKED}⟦yes<close>\n⟧", f"{ASKED}⟦no<close>\n⟧"]
ONLINE = {"rl": "grpo", "reward_funcs": ["any.function"], "max_completion_length": 4}


def sequences(rows, tokenizer=None, entry=None, **keys):
    data, tokenizer = run(rows, tokenizer, entry, **{"rl": "dpo"} | keys)
    groups = [data.train.group(index).examples for index in range(len(data.train))]
    return [marked(example, tokenizer) for group in groups for example in group]


@pytest.mark.parametrize(
    "row",
    [
        TEXTS | {"question": "Q"},
        TEXTS | {"Input": "Q"},
        TEXTS | {"instruction": "Q", "input": ""},
        TEXTS | {"prompt": None, "query": "Q"},
        TEXTS | {"messages": Q + YES},
        TEXTS
        | {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "yes"}]},
        {"prompt": json.dumps(Q), "chosen": json.dumps(YES), "rejected": json.dumps(NO[0])},
        {"prompt": None, "chosen": json.dumps(Q + YES), "rejected": json.dumps(Q + NO)},
        {
            "input": {"messages": Q, "tools": []},
            "preferred_output": YES,
            "non_preferred_output": NO,
        },
    ],
)
def test_each_form_gives_the_same_pair(row):
    assert sequences([row]) == IN_TEMPLATE


def test_without_a_template_the_prompts_parts_are_paragraphs():
    row = TEXTS | {"system": "S", "instruction": "Do", "input": "this"}
    assert sequences([row], make_tokenizer(None))[0] == "<bos>S\n\nDo\n\nthis\n\n⟦yes<eos>⟧"


def test_a_question_that_the_answers_repeat_is_not_written_twice():
    row = {"question": "Why?", "chosen": "Why? So.", "rejected": "Why? No."}
    assert sequences([row])[0] == "<bos>Why?⟦ So.<eos>⟧"


@pytest.mark.parametrize("prompt", [{}, {"prompt": "\n\nHuman: Q\n\nAssistant:"}])
def test_a_transcript_becomes_turns(prompt):
    start = "" if prompt else "\n\nHuman: Q\n\nAssistant: "
    row = prompt | {side: start + text for side, text in TEXTS.items()}
    assert sequences([row], entry={"type": "chat_template"}) == IN_TEMPLATE


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (TEXTS | {"prompt": None}, "prompt is empty"),
        (TEXTS | {"prompt": ""}, "prompt is empty"),
        (TEXTS | {"ctx": "Q"}, "field_prompt: ctx"),
        (TEXTS | dialogue("Q", "maybe"), "none of its answers"),
        (TEXTS | {"prompt": repr(Q)}, "not JSON"),
        ({"prompt": Q, "chosen": [YES[0] | {"weight": 0.5}], "rejected": NO}, "Give 0 or 1"),
        (dialogue("Q", "yes") | {"label": True}, "Set rl: kto"),
    ],
)
def test_a_row_that_would_train_wrongly_is_refused(row, words):
    with pytest.raises(UserError, match=f"row 1: .*{words}"):
        sequences([row])


@pytest.mark.parametrize("rl", ["dpo", "orpo", "kto"])
def test_only_the_assistants_turns_in_an_answer_are_scored(rl):
    chosen = dialogue("", "which?", "THIS", "yes")["messages"][1:]
    text = sequences([{"prompt": Q, "chosen": chosen, "rejected": NO}], rl=rl)[0]
    assert text.endswith(f"which?<close>⟧\n{USER}THIS<close>\n{BOT}⟦yes<close>⟧\n")


def test_a_pair_that_truncation_makes_identical_is_dropped():
    rows = [{"prompt": "Q", **{x: start + x for x in TEXTS}} for start in ("", "so " * 9)]
    data, _ = run(rows, rl="dpo", sequence_len=16, excess_length_strategy="truncate")
    assert (len(data.train), data.counts.dropped) == (1, {"with the same answer twice": 1})


@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_rated_chats_last_turn_is_the_answer(label):
    rows = [{"messages": Q + YES, label: True}, {"messages": Q + NO, label: False}]
    assert sequences(rows, rl="kto") == IN_TEMPLATE


@pytest.mark.parametrize("row", [{"prompt": json.dumps(Q)}, {"Messages": json.dumps(Q + YES)}])
def test_json_text_is_a_chat_among_prompts(row):
    assert sequences([row], **ONLINE) == [ASKED]


@pytest.mark.parametrize(
    "row",
    [{"Question": "Q", "Answer": "yes"}, {"prompt": json.dumps(Q), "completion": json.dumps(YES)}],
)
def test_two_columns_are_a_chat_in_fine_tuning(row):
    assert learnt([row]) == [f"{ASKED}⟦yes<close>⟧\n"]


@pytest.mark.parametrize("text", [json.dumps(Q + YES), '{"role": "admin"}'])
def test_json_that_the_model_is_to_write_stays_text(text):
    assert learnt([{"prompt": "Q", "completion": text}]) == [f"<bos>Q⟦{text}<eos>⟧"]


def test_a_question_is_not_trained_without_its_context():
    with pytest.raises(UserError, match="no known shape"):
        run([{"context": "C", "question": "Q", "answer": "A"}])


@pytest.mark.parametrize("name", ["weight", "loss", "loss_weight", "loss_scale", "loss_mask"])
def test_a_messages_weight_has_several_names(name):
    data, _ = run([{"messages": [*Q, YES[0] | {name: 0.5}]}])
    assert set(data.train[0].weights[data.train[0].supervised]) == {0.5}
