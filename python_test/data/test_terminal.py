import unicodedata

import pytest

from data.data_helpers import dialogue, make_tokenizer, run
from easydel_core.errors import UserError
from easydel_like.data import preview

CODES = "\x1b]0;title\x07\r\x08\x9b2J\x7f\u202e"


def is_harmless(text):
    return all(c == "\n" or unicodedata.category(c) not in ("Cc", "Cf") for c in text)


def test_a_preview_shows_control_codes_and_the_tokens_keep_them():
    data, tokenizer = run([dialogue(CODES, CODES)])
    shown = preview(data.train[0], tokenizer, colour=False)
    assert is_harmless(shown)
    assert shown.count("␛]0;title␇") == 2
    assert tokenizer.decode(data.train[0].input_ids).count(CODES) == 2


@pytest.mark.parametrize(
    "row", [{CODES: "a", "b": "c"}, {"messages": [{"role": CODES, "content": "a"}]}]
)
def test_an_error_that_quotes_a_row_holds_no_control_code(row):
    with pytest.raises(UserError, match="title") as caught:
        run([row])
    assert is_harmless(str(caught.value))


def test_a_preview_decodes_each_token_a_bounded_number_of_times(monkeypatch):
    data, _ = run([dialogue(*["some words"] * 200)], sequence_len=8192)
    tokenizer = make_tokenizer()
    decode = tokenizer.decode
    sizes = []

    def counting(ids, **options):
        sizes.append(len(ids))
        return decode(ids, **options)

    monkeypatch.setattr(tokenizer, "decode", counting)
    assert preview(data.train[0], tokenizer, colour=False).count("«some words<close>»") == 100
    assert sum(sizes) < 3 * len(data.train[0].input_ids)
