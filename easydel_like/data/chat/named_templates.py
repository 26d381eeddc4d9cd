"""Named chat templates, and the choice of one for a run."""

import os
import re
from pathlib import Path
from typing import Any

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.config.text_file import open_text

FALLBACK = "tokenizer_default_fallback_"
MAX_TEMPLATE_CHARACTERS = 1_000_000
BOS = "{{ bos_token or '' }}"


def _with_headers(start: str, header: str, content: str, end: str) -> str:
    """A format in which every turn is a header, its content and an ending. `header` is an expression of `role`."""
    return (
        f"{start}{{% for message in messages %}}{{% set role = message.role %}}{{{{ {header} }}}}{{{{ {content} }}}}"
        f"{{{{ {end} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{% set role = 'assistant' %}}{{{{ {header} }}}}{{% endif %}}"
    )


def _with_system_in_user(user: str, answer: str, invitation: str) -> str:
    """A format with no system role: a system prompt opens the next user turn. The parts are expressions of `text`."""
    return (
        f"{BOS}{{% set held = namespace(system='') %}}{{% for message in messages %}}"
        "{% set text = message.content | trim %}"
        "{% if message.role == 'system' %}{% set held.system = held.system + text + '\\n\\n' %}"
        f"{{% elif message.role == 'assistant' %}}{{{{ {answer} }}}}"
        f"{{% else %}}{{% set text = held.system + text %}}{{% set held.system = '' %}}{{{{ {user} }}}}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {invitation} }}}}{{% endif %}}"
    )


TEMPLATES = {
    "chatml": _with_headers("", r"'<|im_start|>' + role + '\n'", "message.content", r"'<|im_end|>\n'"),
    "llama3": _with_headers(
        BOS, r"'<|start_header_id|>' + role + '<|end_header_id|>\n\n'", "message.content | trim", "'<|eot_id|>'"
    ),
    "phi_3": _with_headers(BOS, r"'<|' + role + '|>\n'", "message.content", r"'<|end|>\n'"),
    "alpaca": _with_headers(
        BOS,
        r"{'system': '', 'assistant': '### Response:\n'}.get(role, '### Instruction:\n')",
        "message.content",
        r"(eos_token if role == 'assistant' else '') + ('' if loop.last and role == 'assistant' else '\n\n')",
    ),
    "gemma": _with_system_in_user(
        r"'<start_of_turn>user\n' + text + '<end_of_turn>\n'",
        r"'<start_of_turn>model\n' + text + '<end_of_turn>\n'",
        r"'<start_of_turn>model\n'",
    ),
    "mistral": _with_system_in_user("'[INST] ' + text + ' [/INST]'", "' ' + text + eos_token", "''"),
}
TEMPLATES |= {"gemma3": TEMPLATES["gemma"], "mistral_v1": TEMPLATES["mistral"]}


def chosen_template(config: RunConfig, own: Any) -> str | None:
    """The template that the run or its entries ask for; None leaves the tokenizer's `own`."""
    holders: list[RunConfig | DatasetSpec] = [config, *config.datasets, *config.test_datasets]
    asked = [_resolve(keys, own) for keys in holders if keys.chat_template or keys.chat_template_jinja]
    if any(template != asked[0] for template in asked):
        raise UserError(
            "The run and its data sets ask for different chat templates, but one is exported. "
            "Set chat_template once, at the top level."
        )
    return asked[0] if asked and asked[0] is not own else None


def _resolve(keys: RunConfig | DatasetSpec, own: Any) -> Any:
    name, jinja = keys.chat_template, keys.chat_template_jinja
    if jinja:
        if name not in (None, "jinja"):
            raise UserError("chat_template and chat_template_jinja are both set. Keep one.")
        return jinja if _is_jinja(jinja) else _read(jinja)
    if name is None or name == "jinja":
        raise UserError("chat_template: jinja needs the template, or its path, in chat_template_jinja.")
    if _is_jinja(name):
        return name
    if name == "tokenizer_default":
        return own
    if (named := name.removeprefix(FALLBACK)) not in TEMPLATES:
        raise UserError(
            f"chat_template is {name!r}.{did_you_mean(named, [*TEMPLATES, 'tokenizer_default'])} Use "
            f"{', '.join(TEMPLATES)}, tokenizer_default or {FALLBACK}NAME, or give your own in chat_template_jinja."
        )
    return own if own and name.startswith(FALLBACK) else TEMPLATES[named]


def _is_jinja(text: str) -> bool:
    return bool(re.search(r"\{[{%]", text))


def _read(path: str) -> str:
    with open_text(Path(os.path.expanduser(path))) as reader:
        text = reader.read(MAX_TEMPLATE_CHARACTERS + 1)
    if len(text) > MAX_TEMPLATE_CHARACTERS or not _is_jinja(text):
        raise UserError(f"chat_template_jinja names {path}, which holds no Jinja template. Name one that does.")
    return text
