"""A tiny model that calls tools by chance, and the tools that it calls."""

import json

import numpy as np
from transformers import PreTrainedTokenizerFast

from support import write_model, write_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<done>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
DONE = 259


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


WORDS = {"yes": 260, call("double", x=1): 261, call("double", x=2): 262, call("count"): 263}


def write_caller(folder, family="llama"):
    """Each of its likely tokens is a word, a whole call, or the end of a turn."""

    def bias(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 4
        tensors["lm_head.weight"][:, 0] = -2
        tensors["lm_head.weight"][list(WORDS.values()), 0] = 1
        tensors["lm_head.weight"][DONE, 0] = 1.2

    write_model(folder, family, edit=bias)
    write_tokenizer(folder, TEMPLATE)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(list(WORDS))
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": DONE}))
    return folder


def double(x: int) -> int:
    """Doubles.

    Args:
        x: A number.
    """
    return 2 * x


class Counter:
    def reset(self, prompt, start, **_):
        self.total = start
        return f" from {start}"

    def count(self) -> int:
        """Counts."""
        self.total += 1
        return self.total

    def get_reward(self):
        return self.total / 10


def results(completions, **_):
    return [np.log1p(sum(x["role"] == "tool" for x in messages)) for messages in completions]
