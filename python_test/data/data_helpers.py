"""Small tokenizers, and short ways to prepare rows and see what is supervised."""

import itertools
import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from easydel_like import TrainingObjective
from easydel_like.batching.batch import BatchShape
from easydel_like.batching.rows import host_rows
from easydel_like.config import load_config
from easydel_like.data import load_tokenizer, prepare
from easydel_like.data.example import WEIGHT
from easydel_like.methods import method_of, reader_of

VOCAB_SIZE = 320
MARKERS = ["<bos>", "<eos>", "<open>", "<close>", "<stop>"]
LOOP = "{{ bos_token }}{% for turn in messages %}<open>{{ turn.role }}:BODY<close>\n\n{% endfor %}"
USER = "<open>user:"
BOT = "<open>assistant:"
INVITATION = "{% if add_generation_prompt %}<open>assistant:{% endif %}"


def template_with(body):
    return LOOP.replace("BODY", body).replace("\n\n", "{{ '\\n' }}") + INVITATION


TEMPLATE = template_with("{{ turn.content }}")


def make_tokenizer(template=TEMPLATE, merges=(), markers=(), adds="<bos> $A"):
    """A token for each byte and each merge. Like GPT-2's, it trims spaces from offsets."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE(dict(zip(symbols, itertools.count())), list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*MARKERS, *markers])
    framing = processors.TemplateProcessing(
        adds, special_tokens=[(m, core.token_to_id(m)) for m in MARKERS[:2]]
    )
    core.post_processor = processors.Sequence(
        [processors.ByteLevel(add_prefix_space=False), framing]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=template,
    )


def run(source, tokenizer=None, entry=None, rows_needed=None, group_of=None, **settings):
    """Prepares a path or in-memory data; returns the result and the tokenizer."""
    where = (
        {"path": source}
        if isinstance(source, str) or hasattr(source, "is_file")
        else {"data": source}
    )
    config = load_config({"base_model": "unused", "datasets": [where | (entry or {})]} | settings)
    tokenizer = load_tokenizer(config, tokenizer or make_tokenizer())
    reader = objective_with(group_of) if group_of else reader_of(method_of(config, VOCAB_SIZE))
    return prepare(config, tokenizer, VOCAB_SIZE, rows_needed=rows_needed, reader=reader), tokenizer


def objective_with(group_of):
    class Own(TrainingObjective):
        examples = staticmethod(group_of)

    return Own()


def rows_of(batches, step, row_numbers, length):
    """Returns some rows of a step, as a host builds them."""
    examples = batches.examples
    names = (*examples.layout.extra_names, *([WEIGHT] if examples.has_weights else []))
    shape = BatchShape(1, 1, length, extra_names=names, shares_prompts=batches.shares_prompts)
    return host_rows(batches.update(step), row_numbers, shape)


def marked(example, tokenizer):
    runs = itertools.groupby(
        zip(example.input_ids.tolist(), example.supervised, strict=True), lambda pair: pair[1]
    )
    texts = [(on, tokenizer.decode([token for token, _ in pairs])) for on, pairs in runs]
    return "".join(f"⟦{text}⟧" if on else text for on, text in texts)


def learnt(source, tokenizer=None, entry=None, **settings):
    """Each training example as text, with ⟦⟧ around the supervised tokens."""
    data, tokenizer = run(source, tokenizer, entry, **settings)
    return [marked(example, tokenizer) for example in data.train]


def dialogue(*contents):
    roles = itertools.cycle(("user", "assistant"))
    return {"messages": [{"role": next(roles), "content": content} for content in contents]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def calling(arguments):
    return template_with(
        "{% if loop.first and tools %}{{ tools | tojson }}{% endif %}{{ turn.content }}"
        f"{{% for call in turn.tool_calls %}}@{{{{ call.function.name }}}}"
        f"{{{{ {arguments} }}}}{{% endfor %}}"
    )


def tool_chat(arguments, **columns):
    call = {"function": {"name": "add", "arguments": arguments}}
    request = {"role": "assistant", "content": None, "tool_calls": [call]}
    rest = [{"role": "tool", "content": "4"}, {"role": "assistant", "content": "four"}]
    return {"messages": [{"role": "user", "content": "sum"}, request, *rest], **columns}


def trained_parts(*args, **options):
    """The supervised stretches of each example."""
    return [re.findall("⟦(.*?)⟧", text, re.DOTALL) for text in learnt(*args, **options)]


def changed(row, turn, **fields):
    """A chat with other fields in one message."""
    messages = list(row["messages"])
    messages[turn] = messages[turn] | fields
    return row | {"messages": messages}
