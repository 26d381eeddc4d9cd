"""A named template stops with EOS where the tokenizer lacks its own end of turn."""

import pytest

from data.data_helpers import dialogue, learnt, make_tokenizer, run
from easydel_like import UserError

CHAT = dialogue("q", "a")
ENDINGS = {
    "chatml": "<|im_end|>",
    "chatml_tools": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "phi_3": "<|end|>",
    "gemma": "<end_of_turn>",
}


@pytest.mark.parametrize(("name", "end"), ENDINGS.items())
def test_eos_stands_in_for_an_end_of_turn_that_is_no_token(name, end):
    [with_token] = learnt([CHAT], make_tokenizer(markers=[end]), chat_template=name)
    assert f"⟦a{end}⟧" in with_token
    assert learnt([CHAT], chat_template=name) == [with_token.replace(end, "<eos>")]
    assert learnt([CHAT], chat_template=name, data_version=1) == [with_token]


def test_a_token_that_the_run_adds_is_used():
    [text] = learnt([CHAT], chat_template="chatml", tokens=["<|im_end|>"])
    assert "⟦a<|im_end|>⟧" in text


def test_a_tokenizer_that_could_not_stop_at_all_is_refused():
    tokenizer = make_tokenizer()
    tokenizer.eos_token = None
    with pytest.raises(UserError, match="special_tokens"):
        run([CHAT], tokenizer, chat_template="chatml")
