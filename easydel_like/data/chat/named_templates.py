"""Named chat templates, and the choice of one for a run."""

import os
import re
from collections.abc import Container
from pathlib import Path

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.config.text_file import open_text
from easydel_like.console import log

# A tokenizer has one template, several by name, or none.
TemplateSource = str | dict[str, str] | None

FALLBACK = "tokenizer_default_fallback_"
MAX_TEMPLATE_CHARACTERS = 1_000_000
BOS = "{{ bos_token or '' }}"
TRIMMED_TEXT = "{% set text = message.content | trim %}"
GEMMA3_PARTS = (
    "{% set parts = namespace(text='') %}"
    "{% for part in ([message] if message.content is string else message.content) %}"
    "{% set parts.text = parts.text + ('<start_of_image>' if part.type == 'image' "
    "else (part.text or part.content) | trim) %}"
    "{% endfor %}{% set text = parts.text %}"
)


def _written(expression: str) -> str:
    """Returns the Jinja tag that writes an expression."""
    return "{{ " + expression + " }}"


def _with_headers(*, start: str, header: str, content: str, end: str) -> str:
    """Returns a template in which every turn is a header, its content and an ending.

    These three are Jinja expressions of `role` and `message`.
    """
    parts = [
        start,
        "{% for message in messages %}{% set role = message.role %}",
        _written(header),
        _written(content),
        _written(end),
        "{% endfor %}{% if add_generation_prompt %}{% set role = 'assistant' %}",
        _written(header),
        "{% endif %}",
    ]
    return "".join(parts)


def _with_system_in_user(*, user: str, answer: str, prompt: str) -> str:
    """Returns a template with no system role, in which a system prompt opens the next user turn.

    The arguments are Jinja expressions of `text`.
    """
    parts = [
        BOS,
        "{% set held = namespace(system='') %}{% for message in messages %}",
        TRIMMED_TEXT,
        "{% if message.role == 'system' %}{% set held.system = held.system + text + '\\n\\n' %}",
        "{% elif message.role == 'assistant' %}",
        _written(answer),
        "{% else %}{% set text = held.system + text %}{% set held.system = '' %}",
        _written(user),
        "{% endif %}{% endfor %}{% if add_generation_prompt %}",
        _written(prompt),
        "{% endif %}",
    ]
    return "".join(parts)


# ChatML with the tags of Hermes and Qwen, which servers' `hermes` parsers read. Without tools and
# calls it writes what `chatml` does.
CHATML_WITH_TOOLS = r"""
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' + (messages[0].content + '\n\n' if has_system else '') }}
    {{- 'These tools are at hand:\n<tools>' }}
    {%- for tool in tools %}
        {{- '\n' }}{{ tool | tojson }}
    {%- endfor %}
    {{- '\n</tools>\n\nTo call one, write:\n<tool_call>\n' }}
    {{- '{"name": NAME, "arguments": OBJECT}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.role == 'tool' %}
        {{- '<tool_response>\n' + message.content + '\n</tool_response>' }}
    {%- else %}
        {{- message.content or '' }}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": "' + function.name + '", "arguments": ' }}
        {{- function.arguments if function.arguments is string else function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()

TEMPLATES = {
    "chatml": _with_headers(
        start="",
        header=r"'<|im_start|>' + role + '\n'",
        content="message.content",
        end=r"'<|im_end|>\n'",
    ),
    "chatml_tools": CHATML_WITH_TOOLS,
    "llama3": _with_headers(
        start=BOS,
        header=r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n'",
        content="message.content | trim",
        end="'<|eot_id|>'",
    ),
    "phi_3": _with_headers(
        start=BOS,
        header=r"'<|' + role + '|>\n'",
        content="message.content",
        end=r"'<|end|>\n'",
    ),
    "alpaca": _with_headers(
        start=BOS,
        header=r"{'system': '', 'assistant': '### Response:\n'}.get(role, '### Instruction:\n')",
        content="message.content",
        end=(
            "(eos_token if role == 'assistant' else '') + "
            r"('' if loop.last and role == 'assistant' else '\n\n')"
        ),
    ),
    "gemma": _with_system_in_user(
        user=r"'<start_of_turn>user\n' + text + '<end_of_turn>\n'",
        answer=r"'<start_of_turn>model\n' + text + '<end_of_turn>\n'",
        prompt=r"'<start_of_turn>model\n'",
    ),
    "mistral": _with_system_in_user(
        user="'[INST] ' + text + ' [/INST]'",
        answer="' ' + text + eos_token",
        prompt="''",
    ),
}
TEMPLATES |= {
    "gemma3": TEMPLATES["gemma"].replace(TRIMMED_TEXT, GEMMA3_PARTS),
    "mistral_v1": TEMPLATES["mistral"],
}
# What ends a turn in the templates that do not write EOS. Each is always inside a quoted text.
ENDS_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>")


def able_to_stop(template: str, vocabulary: Container[str], eos_token: str | None) -> str:
    """Returns a named template with EOS in place of an end of turn that is no token.

    Generation stops only at a token. The model knows EOS already, so no embedding has to be added.
    """
    for end in ENDS_OF_TURN:
        if end in template and end not in vocabulary:
            if eos_token is None:
                raise UserError(
                    f"chat_template ends a turn with {end}, and the tokenizer has neither that "
                    f"token nor an EOS. Add special_tokens: {{eos_token: '{end}'}}."
                )
            log.info("The tokenizer has no %s, so turns end with %s.", end, eos_token)
            return template.replace(end, "' + eos_token + '")
    return template


def chosen_template(config: RunConfig, own: TemplateSource) -> TemplateSource:
    """Returns the template that the run or its entries ask for, or None for the tokenizer's own."""
    holders: list[RunConfig | DatasetSpec] = [config, *config.datasets, *config.test_datasets]
    asking = [keys for keys in holders if keys.chat_template or keys.chat_template_jinja]
    if not asking:
        return None
    first, *others = (_resolve(keys, own) for keys in asking)
    if any(template != first for template in others):
        raise UserError(
            "The run and its data sets ask for different chat templates, but one is exported. "
            "Set chat_template once, at the top level."
        )
    return None if first is own else first


def _resolve(keys: RunConfig | DatasetSpec, own: TemplateSource) -> TemplateSource:
    name = keys.chat_template
    if jinja := keys.chat_template_jinja:
        if name not in (None, "jinja"):
            raise UserError("chat_template and chat_template_jinja are both set. Keep one.")
        return jinja if _is_jinja(jinja) else _read(jinja)
    if name is None or name == "jinja":
        raise UserError(
            "chat_template: jinja needs the template, or its path, in chat_template_jinja."
        )
    if _is_jinja(name):
        return name
    if name == "tokenizer_default":
        return own
    named = name.removeprefix(FALLBACK)
    if named not in TEMPLATES:
        hint = did_you_mean(named, [*TEMPLATES, "tokenizer_default"])
        raise UserError(
            f"chat_template is {name!r}.{hint} Use {', '.join(TEMPLATES)}, tokenizer_default or "
            f"{FALLBACK}NAME, or give your own in chat_template_jinja."
        )
    return own if own and name.startswith(FALLBACK) else TEMPLATES[named]


def _is_jinja(text: str) -> bool:
    return bool(re.search(r"\{[{%]", text))


def _read(path: str) -> str:
    with open_text(Path(os.path.expanduser(path))) as reader:
        text = reader.read(MAX_TEMPLATE_CHARACTERS + 1)
    if len(text) > MAX_TEMPLATE_CHARACTERS or not _is_jinja(text):
        raise UserError(
            f"chat_template_jinja names {path}, which holds no Jinja template. Name one that does."
        )
    return text
