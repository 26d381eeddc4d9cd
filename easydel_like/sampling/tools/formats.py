"""How each family writes a call, as response templates for transformers' `parse_response`."""

from typing import Any, NamedTuple

Field = dict[str, Any]
NAME = r"(?P<name>[\w.-]+)"
AS_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TEXT: Field = {"repeats": True, "join": "\n"}


class CallFormat(NamedTuple):
    """A way to write calls.

    Attributes:
      template: The response template.
      opening: What starts a call. If it is left in the content, that call was malformed.
      ends: The tokens that may end a turn that calls.
    """

    template: dict[str, Any]
    opening: str | None = None
    ends: tuple[str, ...] = ()


def _template(calls: Field, think: str = "<think>", end: str = "</think>") -> dict[str, Any]:
    """`think` is the pattern that opens reasoning. Of the prompt, only a last one is parsed."""
    return {
        "start_anchor_pattern": rf"(?={think}\s*\Z)|(?<!{think}\s*)\Z",
        "fields": {
            "reasoning_content": {"open_pattern": think, "close": end},
            "tool_calls": calls,
            "content": TEXT,
        },
    }


def _named(open_pattern: str, close_pattern: str, parser: str, **arguments: Any) -> Field:
    """Returns the field for calls whose opening has the name, and whose body has the arguments."""
    return {
        "open_pattern": open_pattern,
        "close_pattern": close_pattern,
        "content": parser,
        "content_args": arguments,
        "transform": AS_CALL,
        "repeats": True,
    }


_JSON: Field = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
    "repeats": True,
}
# One newline on each side of a value is markup, and the rest is the value's.
_PARAMETERS = _named(
    rf"<tool_call>\s*<function={NAME}>",
    r"</function>\s*</tool_call>",
    "xml-inline",
    tag_pattern=r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
)
_KEYS_AND_VALUES = _named(
    rf"<tool_call>{NAME}(?=\s*<)",
    "</tool_call>",
    "xml-inline",
    tag_pattern=r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)
_LLAMA = _named(
    rf'\A\s*(?:<\|python_tag\|>)?\{{(?:"type": ?"function", ?)?"name": ?"{NAME}", ?"parameters":',
    r"\}\s*\Z",
    "json",
)
_GEMMA = _named(
    rf"<\|tool_call>call:{NAME}(?=\{{)",
    r"<tool_call\|>",
    "json",
    unquoted_keys=True,
    string_delims=[['<|"|>', '<|"|>']],
)
_PYTHON: Field = {
    "open": "<|tool_call_start|>",
    "close": "<|tool_call_end|>",
    "content": "python-call-list",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}
# V3 and R1 write the word `function` first, and put the arguments in a code fence.
_DEEPSEEK = _named(
    r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
    rf"(?:function<｜tool▁sep｜>{NAME}\n```json|{NAME}<｜tool▁sep｜>(?=\s*\{{))",
    r"(?:```)?<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
    "json",
)
_CHANNEL = r"<\|channel\|>"
_MESSAGE = r"<\|message\|>"
_HARMONY = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "thinking": TEXT | {"open_pattern": f"{_CHANNEL}analysis{_MESSAGE}", "close": "<|end|>"},
        "content": TEXT
        | {"open_pattern": f"{_CHANNEL}(?:final|commentary){_MESSAGE}", "close": "<|end|>"},
        "tool_calls": _named(
            rf"(?:to=functions\.{NAME}\s*{_CHANNEL}\w+|{_CHANNEL}\w+ to=functions\.{NAME})"
            rf"\s*(?:<\|constrain\|>)?\s*(?:json)?\s*{_MESSAGE}",
            r"<\|end\|>",
            "json",
        ),
    },
}

FORMATS = {
    "Qwen2.5 and Qwen3": CallFormat(_template(_JSON), "<tool_call>", ("<|im_end|>",)),
    "Qwen3.5 and Nemotron 3": CallFormat(_template(_PARAMETERS), "<tool_call>", ("<|im_end|>",)),
    "GLM and Laguna": CallFormat(
        _template(_KEYS_AND_VALUES), "<tool_call>", ("<|observation|>", "</assistant>")
    ),
    "Llama 3": CallFormat(_template(_LLAMA), None, ("<|eot_id|>", "<|eom_id|>")),
    "gpt-oss": CallFormat(_HARMONY, None, ("<|call|>",)),
    "Gemma 4": CallFormat(
        _template(_GEMMA, r"<\|channel>thought", "<channel|>"),
        "<|tool_call>",
        ("<|tool_response>",),
    ),
    "LFM2.5": CallFormat(_template(_PYTHON), "<|tool_call_start|>", ("<|im_end|>",)),
    "DeepSeek": CallFormat(
        _template(_DEEPSEEK), "<｜tool▁call▁begin｜>", ("<｜end▁of▁sentence｜>",)
    ),
}
