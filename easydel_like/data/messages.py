"""The many ways to write a chat, reduced to the one that templates take."""

import json
from typing import Any, NamedTuple

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.row import Row, folded

Message = dict[str, Any]

ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose text is a call, in JSON
TEXT_PARTS = ("text", "input_text", "output_text")


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]
    variables: dict[str, Any]  # for the template, `tools` among them


class ChatReader:
    def __init__(self, spec: DatasetSpec) -> None:
        self._spec = spec
        own = {role: (role, *names) for role, names in spec.roles.items()}
        self._roles = {folded(name): role for table in (ROLES, own) for role, names in table.items() for name in names}
        self._trained_roles = {self._roles.setdefault(folded(name), name) for name in spec.roles_to_train}
        older = {"role": spec.message_field_role, "content": spec.message_field_content}
        self._renamed = {key: name for key, name in older.items() if name} | spec.message_property_mappings

    def read(self, row: Row, context: list[Any], turns: list[Any]) -> Chat:
        """`context` comes before `turns`, and is never supervised."""
        messages, trained = [], []
        for number, given in enumerate([*context, *turns], start=1):
            message, flag = self._message(given, Row(row.fields, f"{row.where}, message {number}"))
            if message["role"] != "system" or not self._spec.drop_system_message:
                messages.append(message)
                trained.append(flag and number > len(context))
        has_system = self._spec.drop_system_message or any(message["role"] == "system" for message in messages)
        if messages and not has_system and (system := row.text(self._spec.field_system, optional=True)):
            messages.insert(0, {"role": "system", "content": system})
            trained.insert(0, "system" in self._trained_roles)
        return Chat(messages, trained, self._variables(row))

    def _variables(self, row: Row) -> dict[str, Any]:
        own = row.parsed("chat_template_kwargs", row.fields.get("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise row.error(f"chat_template_kwargs is {own!r:.60}. Expected keys and values.")
        column = self._spec.field_tools
        tools = [row.parsed(column, tool) for tool in _listed(row.parsed(column, row.fields.get(column)))]
        if not all(isinstance(tool, dict) for tool in tools):
            raise row.error(f"{column} is {tools!r:.60}. Expected a list of JSON schemas.")
        return self._spec.chat_template_kwargs | own | ({"tools": tools} if tools else {})

    def _message(self, given: Any, row: Row) -> tuple[Message, bool]:
        if not isinstance(given, dict):
            raise row.error(f'found {given!r:.60}. Expected {{"role": ..., "content": ...}}.')
        message = dict(given)
        for key, name in ({"role": "from", "content": "value"} | self._renamed).items():
            if name in message and (key in self._renamed or message.get(key) is None):
                message[key] = message.pop(name)
        calls = _listed(row.parsed("tool_calls", message.pop("tool_calls", None) or message.pop("function_call", None)))
        speaker = message.get("role")
        if speaker is None or not ("content" in message or calls or len(message) == 1):
            raise row.error(
                f"it has the keys {some_of(map(str, given), 8)}, and needs role and content. "
                "Name them in message_property_mappings."
            )
        if (role := self._roles.get(folded(str(speaker)))) is None:
            raise row.error(
                f"the role {speaker!r} is not known. Use system, user, assistant or tool, or map it in the entry: "
                f"roles: {{user: [{speaker}]}}."
            )
        if speaker in CALLING_ROLES and not calls:
            calls = _listed(row.parsed("the call", message.pop("content", None)))
        flag = message.pop(self._spec.message_field_training or "weight", None)
        if flag not in (None, 0, 1):
            raise row.error(f"its training flag is {flag!r:.40}. Expected true, false, 1 or 0.")
        message = {key: value for key, value in message.items() if value is not None}
        message |= {"role": role, "content": _content(message.get("content"), role, row)}
        if calls:
            message["tool_calls"] = [_call(call, row) for call in calls]
        return message, role in self._trained_roles if flag is None else bool(flag)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _content(content: Any, role: str, row: Row) -> str:
    if isinstance(content, str):
        return content
    parts = _listed(content)
    is_text = [isinstance(part, dict) and part.get("type", "text") in TEXT_PARTS and "text" in part for part in parts]
    if role == "tool" and content is not None and not (parts and all(is_text)):
        return json.dumps(content, ensure_ascii=False, default=str)
    for part, plain in zip(parts, is_text, strict=True):
        if isinstance(part, dict) and not plain:
            raise row.error(f"its content holds {part!r:.60}, and only text can be trained on. Remove that part.")
    return "".join(row.as_text("content", part["text"] if isinstance(part, dict) else part) for part in parts)


def _call(call: Any, row: Row) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(f'the tool call {call!r:.60} has no name. Expected {{"function": {{"name": ...}}}}.')
    arguments = row.parsed("arguments", function.get("arguments", function.get("parameters"))) or {}
    if not isinstance(arguments, dict):
        raise row.error(f"the arguments of {function['name']} are {arguments!r:.60}. Expected a JSON object.")
    others = {key: value for key, value in call.items() if value is not None and (function is not call or key == "id")}
    return {"type": "function", **others, "function": {"name": function["name"], "arguments": arguments}}
