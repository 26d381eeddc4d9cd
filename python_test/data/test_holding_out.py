"""What is evaluated was not trained on."""

import numpy as np
import pytest

from data.data_helpers import dialogue, make_tokenizer, run, template_with
from easydel_like import UserError

CUTS_REASONING = template_with(
    "{{ turn.content if loop.last else turn.content.split('</think>')[-1] }}"
)
PAIRS = [{"prompt": f"#{n}#", "chosen": "yes", "rejected": "no"} for n in range(10)]
ONLINE = {"rl": "grpo", "reward_funcs": ["any.function"], "max_completion_length": 4}


def rows_in(examples, tokenizer):
    return {tokenizer.decode(example.input_ids).split("#")[1] for example in examples}


@pytest.mark.parametrize(
    ("rows", "entry", "keys"),
    [
        ([dialogue(*[f"#{n}#", "<think>t</think>a"] * 3) for n in range(10)], {}, {}),
        (
            [f"#{n}#" * 15 for n in range(10)],
            {"type": "completion"},
            {"sequence_len": 12},
        ),
        ([{"text": f"#{n % 10}#", "id": n} for n in range(30)], {}, {}),
        (PAIRS, {}, {"rl": "kto"}),
        (PAIRS * 2, {}, {"rl": "dpo"}),
        (PAIRS * 2, {}, ONLINE),
    ],
    ids=["turns", "pieces", "copies", "split pairs", "pairs", "prompts"],
)
def test_all_that_a_row_gives_falls_on_one_side(rows, entry, keys):
    data, tokenizer = run(rows, make_tokenizer(CUTS_REASONING), entry, val_set_size=0.3, **keys)
    assert len(data.train) > 7 and len(data.train) * 3 == len(data.eval) * 7
    if "type" not in entry:
        assert not rows_in(data.train, tokenizer) & rows_in(data.eval, tokenizer)
    assert len(set(data.eval.origins)) == 3


def test_distinct_rows_are_split_as_a_seeded_permutation_says():
    data, tokenizer = run([f"#{n}#" for n in range(10)], val_set_size=3, seed=5)
    expected = np.random.RandomState(5).permutation(10)[-3:]
    assert rows_in(data.eval, tokenizer) == set(map(str, expected))


def test_a_token_file_gives_up_its_end(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(200, dtype=np.uint16))
    data, _ = run(tmp_path / "ids.npy", val_set_size=3, sequence_len=10)
    assert [example.input_ids[0] for example in data.eval] == [170, 180, 190]


def test_a_row_of_the_test_data_is_not_trained_on():
    data, tokenizer = run(["#1#", "#2#", "#3#"], test_datasets=[{"data": ["#2#", "#4#"]}])
    assert rows_in(data.train, tokenizer) == {"1", "3"}
    assert rows_in(data.eval, tokenizer) == {"2", "4"}
    assert data.counts.dropped == {"also in test_datasets": 1}


def test_one_source_for_both_is_refused():
    with pytest.raises(UserError, match="cannot also be a test"):
        run(["#1#", "#2#"], test_datasets=[{"data": ["#1#", "#2#", "#3#"]}])
