"""Preference rows into tokens: what is scored, what is cut, and how a pair lies in a row."""

import json

import numpy as np
import pytest

from data.data_helpers import rows_of
from easydel_like import UserError, load_config
from easydel_like.batching.batches import Batches
from easydel_like.batching.mismatches import MismatchedBatches
from easydel_like.cli.preprocess import show_data
from easydel_like.data import load_tokenizer, prepare, preview
from easydel_like.methods import method_of, reader_of
from support import VOCABULARY, write_model, write_rows

CHATML = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
PAIR = {"prompt": "Q:", "chosen": "yes", "rejected": "no"}


def turn(role, content):
    return [{"role": role, "content": content}]


QUESTION = turn("user", "Q")
YES = turn("assistant", "yes")
NO = turn("assistant", "no")
CHAT_PAIR = {"prompt": QUESTION, "chosen": YES, "rejected": NO}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("answers") / "base"))


class Prepared:
    def __init__(self, base, rows, entry=None, edit_tokenizer=None, **keys):
        source = {"path": rows} if isinstance(rows, str) else {"data": rows}
        keys = {"rl": "dpo", "datasets": [source | (entry or {})]} | keys
        config = load_config(base_model=base, **keys)
        self.tokenizer = load_tokenizer(config)
        if edit_tokenizer:
            edit_tokenizer(self.tokenizer)
        data = prepare(
            config, self.tokenizer, VOCABULARY, reader=reader_of(method_of(config, VOCABULARY))
        )
        self.examples = data.train
        self.counts = data.counts

    def shown(self, index=0):
        return [preview(x, self.tokenizer, False) for x in self.examples.group(index).examples]

    def batches(self, **options):
        defaults = {"sequence_len": 64, "rows_per_update": 3, "packing": False, "shuffle": False}
        return Batches(self.examples, **defaults | options, pad_to_sequence_len=False, seed=0)


@pytest.mark.parametrize("rl", ["dpo", "simpo"])
def test_a_chatml_pair_has_one_bos_and_one_end_token_for_each_answer(base, rl):
    data = Prepared(base, [CHAT_PAIR], rl=rl, chat_template_jinja="{{ bos_token }}" + CHATML)
    prompt = "<bos><turn>user\nQ<eos>\n<turn>assistant\n"
    assert data.shown() == [prompt + "«yes<eos>\n»", prompt + "«no<eos>\n»"]


def test_there_is_no_bos_if_the_tokenizer_has_none(base):
    def without_bos(tokenizer):
        tokenizer.bos_token = None

    assert Prepared(base, [PAIR], rl="simpo").shown()[0] == "<bos>Q:«yes<eos>»"
    assert Prepared(base, [PAIR], None, without_bos, rl="simpo").shown()[0] == "Q:«yes<eos>»"


def test_each_answer_is_cut_alone(base):
    row = {"prompt": "Q:", "chosen": "ab", "rejected": "x" * 39}
    data = Prepared(base, [row], sequence_len=16, excess_length_strategy="truncate")
    assert data.shown() == ["Q:«ab<eos>»", f"Q:«{'x' * 14}»"]
    assert data.counts.truncated == 1


def test_a_long_prompt_and_a_pair_of_equal_answers_are_dropped_and_counted(base):
    rows = [PAIR | {"prompt": "p" * 16}, PAIR | {"rejected": "yes"}, PAIR]
    data = Prepared(base, rows, sequence_len=16, excess_length_strategy="truncate")
    assert len(data.examples) == 1
    assert data.counts.dropped == {
        "with a prompt that fills sequence_len": 1,
        "with the same answer twice": 1,
    }


def test_max_prompt_len_cuts_only_the_prompts_that_are_in_the_way(base):
    rows = [PAIR | {"prompt": "0123456789abcde"}, PAIR | {"prompt": "01234567"}]
    data = Prepared(base, rows, sequence_len=16, max_prompt_len=4)
    assert [data.shown(index)[1] for index in (0, 1)] == ["bcde«no<eos>»", "01234567«no<eos>»"]


@pytest.mark.parametrize(
    ("chosen", "rejected", "expected"),
    [
        ("It is blue", "It is red", "It is« blue<eos>»"),
        ("It is", "It is not", "It i«s<eos>»"),
        (QUESTION + YES, QUESTION + NO, "<turn>user: Q<done><turn>assistant: «yes<done>»"),
    ],
)
def test_an_implicit_prompt_is_what_the_answers_share(base, chosen, rejected, expected):
    assert Prepared(base, [{"chosen": chosen, "rejected": rejected}]).shown()[0] == expected


def test_orpo_also_scores_the_chosen_prompt(base):
    data = Prepared(base, [PAIR], rl="orpo")
    assert data.shown() == ["<bos>«Q:yes<eos>»", "<bos>Q:«no<eos>»"]
    assert data.examples.group(0).extras == {"prompt_length": 3}


def test_a_reward_is_read_before_a_final_eos_that_is_the_pad_token(base):
    data = Prepared(base, [PAIR | {"margin": 0.5}], rl=None, reward_model=True)
    assert data.shown() == ["Q:ye«s»<eos>", "Q:n«o»<eos>"]
    assert data.examples.group(0).extras == {
        "chosen_position": 4,
        "margin": 0.5,
        "rejected_position": 3,
    }


def test_distillation_scores_the_first_eos_where_it_is_the_pad_token(base):
    row = {"messages": QUESTION + NO + QUESTION + YES}
    keys = {"rl": None, "teacher_model": base, "chat_template_jinja": CHATML}
    [shown] = Prepared(base, [row], {"type": "last_answer"}, **keys).shown()
    assert shown.endswith("no<eos>\n<turn>user\nQ<eos>\n<turn>assistant\n«yes<eos>\n»")


IN_TEMPLATE = "<turn>user\nQ<eos>\n<turn>assistant\n«yes<eos>"
IN_CHATML = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«yes<|im_end|><eos>»"
WHOLE_CHATS = {"chosen": QUESTION + YES, "rejected": QUESTION + NO}
ANSWERS = {"chosen": "yes", "rejected": "no"}


@pytest.mark.parametrize(
    ("entry", "row", "expected"),
    [
        ({}, WHOLE_CHATS | {"prompt": "Q", "messages": QUESTION + YES}, IN_TEMPLATE + "\n»"),
        (
            {"type": "chat_template.default", "field_messages": "chat", "field_chosen": "good"},
            {"chat": QUESTION, "good": YES[0], "rejected": "no"},
            IN_TEMPLATE + "»",
        ),
        ({"type": "chat_template.argilla_chat"}, WHOLE_CHATS, IN_TEMPLATE + "»"),
        ({"type": "bradley_terry.chat_template"}, ANSWERS | {"input": "Q"}, IN_TEMPLATE + "\n»"),
        ({"type": "chatml.ultra"}, WHOLE_CHATS | {"prompt": "Q"}, IN_CHATML),
        ({"type": "chatml.argilla_chat"}, WHOLE_CHATS, IN_CHATML),
        (
            {"type": "chatml.intel"},
            ANSWERS | {"system": "S", "question": "Q"},
            "<|im_start|>system\nS<|im_end|>\n" + IN_CHATML,
        ),
        (
            {"type": "llama3.icr"},
            ANSWERS | {"input": "Q"},
            "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n«yes<|eot_id|><eos>»",
        ),
        (
            {
                "type": {
                    "field_prompt": "q",
                    "prompt_format": "[{prompt}]",
                    "chosen_format": " {chosen}",
                }
            },
            ANSWERS | {"q": "Q"},
            "[Q]« yes<eos>»",
        ),
    ],
)
def test_the_types_of_data_set(base, entry, row, expected):
    assert Prepared(base, [row], entry, chat_template_jinja=CHATML).shown()[0] == expected


@pytest.mark.parametrize(
    ("row", "entry", "keys", "words"),
    [
        (PAIR, {}, {"rl": None}, "row 1: it is a preference pair.*Set rl: dpo"),
        (PAIR, {"type": "chatml.intel"}, {"rl": None}, "is for preference data. Set rl"),
        (PAIR, {"type": "alpaca"}, {}, "is for supervised fine-tuning"),
        ({"prompt": "Q", "completion": "A", "label": True}, {}, {}, "Set rl: kto"),
        ({"prompt": "Q", "completion": "A", "label": "good"}, {}, {"rl": "kto"}, "true or false"),
        ({"prompt": "Q", "chosen": "A"}, {}, {}, "no column 'rejected'"),
        (CHAT_PAIR | {"chosen": []}, {}, {}, "an answer has no messages"),
        (PAIR | {"margin": "wide"}, {}, {"rl": None, "reward_model": True}, "a finite number"),
    ],
)
def test_rows_that_do_not_suit_the_method_are_refused(base, row, entry, keys, words):
    with pytest.raises(UserError, match=words):
        Prepared(base, [row], entry, **keys)


def test_an_unread_column_and_a_special_token_are_reported(base, messages):
    Prepared(base, [PAIR | {"margin": 1, "chosen": "a<turn>b"}])
    assert "the column 'margin'" in messages.text and "such as '<turn>'" in messages.text


def test_a_shared_prompt_is_written_once_but_for_its_last_token(base):
    data = Prepared(base, [PAIR | {"prompt": "abc:"}])
    batch = rows_of(data.batches(share_prompts=True), 0, [0], 13)
    assert data.tokenizer.decode(batch.input_ids[0, :12]) == "abc:yes<eos>:no<eos>"
    assert batch.segment_ids[0].tolist() == [1] * 8 + [2] * 4 + [0]
    assert batch.shared_lengths[0].tolist() == [0] * 8 + [3] * 4 + [0]


@pytest.mark.parametrize(("rl", "opening"), [("dpo", 50), ("orpo", 0)])
def test_a_common_opening_is_left_out_unless_it_is_scored(base, rl, opening):
    rows = [PAIR | {"prompt": "x" * 49 + "." + name + "?"} for name in "abc"]
    batches = Prepared(base, rows, rl=rl).batches(share_prompts=True)
    assert batches.common_prefix == opening


def test_packing_keeps_a_pair_that_is_longer_than_sequence_len(base):
    data = Prepared(base, [{"prompt": "Q", "chosen": "a" * 50, "rejected": "b" * 50}, PAIR])
    assert data.batches(packing=True, share_prompts=True).examples_in(0) == 2


def test_kto_splits_a_pair_and_no_prompt_gets_its_own_answer(base):
    rows = [{"prompt": f"{n}:", "completion": "abcd"[n], "label": n % 2} for n in range(4)]
    data = Prepared(base, rows, rl="kto")
    mismatched = MismatchedBatches(data.batches(), 64)
    texts = [
        data.tokenizer.decode(rows_of(mismatched, step, [0], 12).input_ids[0]) for step in (0, 1)
    ]
    assert texts[0] == "0:c<eos>1:a<eos>2:b<eos>"
    assert texts[1].startswith("3:c<eos>"), "it is alone in its update"

    split = Prepared(base, [PAIR], rl="kto").examples
    assert [split.group(index).extras for index in (0, 1)] == [{"label": 1}, {"label": 0}]


def test_a_truncated_answer_is_whole_again_after_a_shorter_prompt(base):
    rows = [{"prompt": prompt, "completion": "abcd", "label": True} for prompt in ("123456", "1")]
    data = Prepared(base, rows, rl="kto", sequence_len=8, excess_length_strategy="truncate")
    assert data.shown() == ["123456«ab»"]
    batch = rows_of(MismatchedBatches(data.batches(sequence_len=8), 8), 0, [0, 1], 8)
    texts = [
        data.tokenizer.decode(ids[: np.count_nonzero(real)])
        for ids, real in zip(batch.input_ids, batch.segment_ids, strict=True)
    ]
    assert texts == ["123456ab", "1abcd<eos>"]


def test_pairs_are_cached_for_each_method(base, tmp_path, messages):
    path = write_rows(tmp_path / "pairs.jsonl", [PAIR])
    keys = {"dataset_prepared_path": str(tmp_path / "cache")}
    first, other = (Prepared(base, path, rl=rl, **keys) for rl in ("orpo", "dpo"))
    assert "come from" not in messages.text and other.shown() != first.shown()
    again = Prepared(base, path, rl="orpo", **keys)
    assert "come from" in messages.text
    assert again.shown() == first.shown() and again.examples.group(0).extras == {"prompt_length": 3}
    assert again.examples.fingerprint == first.examples.fingerprint


def test_preprocess_shows_both_answers(base, capsys):
    show_data(load_config(base_model=base, rl="dpo", datasets=[{"data": [PAIR]}]), 1, as_json=True)
    printed = capsys.readouterr()
    assert "1, chosen ---\nQ:«yes<eos>»\n--- example 1, rejected ---\nQ:«no<eos>»" in printed.err
    rejected = json.loads(printed.out)["rejected"]
    assert rejected["labels"] == [-100, -100, *rejected["input_ids"][2:]]


def test_a_markup_whose_end_is_a_token_gets_no_eos(base):
    row = ANSWERS | {"question": "Q"}
    data = Prepared(base, [row], {"type": "chatml.intel"}, tokens=["<|im_end|>"])
    assert data.shown()[0].endswith("«yes<|im_end|>»")
