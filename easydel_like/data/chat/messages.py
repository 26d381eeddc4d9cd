"""The many ways to write a chat, reduced to the one that templates take."""

import json
from typing import Any, NamedTuple

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.chat.reasoning import REASONING_KEYS
from easydel_like.data.findings import holds_something, other_fields
from easydel_like.data.reading.row import Row, folded

Message = dict[str, Any]

ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": (
        "assistant",
        "gpt",
        "chatgpt",
        "bot",
        "model",
        "ai",
        "function_call",
        "tool_call",
    ),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's turns whose text is a call, in JSON
TEXT_PARTS = ("text", "input_text", "output_text")
TEXT_KEYS = ("text", "value", "content")  # of a text part
FLAG_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask")
CALL_KEYS = {"id", "type", "index", "function", "name", "arguments", "parameters"}


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]
    variables: dict[str, Any]  # for the template, `tools` among them
    unread: list[str]  # what the messages hold that no template is given
    has_flags: bool  # some message says that it is not to be trained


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
        messages = []
        trained = []
        unread: list[str] = []
        has_flags = False
        for number, given in enumerate([*context, *turns], start=1):
            place = Row(row.fields, f"{row.where}, message {number}")
            message, flag = self._message(given, place, unread)
            if message["role"] == "system" and self._spec.drop_system_message:
                continue
            is_trained = message["role"] in self._trained_roles
            if flag and message["role"] == "tool" and not is_trained:
                unread.append("the loss flag of a tool's result, which is never trained")
            elif flag is not None:
                has_flags |= is_trained and not flag
                is_trained = flag
            messages.append(message)
            trained.append(is_trained and number > len(context))

        column = self._spec.field_system
        system_turns = [message["content"] for message in messages if message["role"] == "system"]
        if self._spec.drop_system_message or row.fields.get(column) in system_turns:
            row.use(column)
        elif messages and not system_turns and (system := row.text(column, optional=True)):
            messages.insert(0, {"role": "system", "content": system})
            trained.insert(0, "system" in self._trained_roles)
        return Chat(messages, trained, self._variables(row), unread, has_flags)

    def _variables(self, row: Row) -> dict[str, Any]:
        own = row.parsed("chat_template_kwargs", row.use("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise row.error(f"chat_template_kwargs is {own!r:.60}. Expected keys and values.")
        tools = _schemas(row, self._spec.field_tools)
        if not tools:  # OpenAI's older spelling
            tools = [wrapped_tool(function) for function in _schemas(row, "functions")]
        return self._spec.chat_template_kwargs | own | ({"tools": tools} if tools else {})

    def _message(self, given: Any, row: Row, unread: list[str]) -> tuple[Message, bool | None]:
        """A message in the usual form, and its training flag."""
        if not isinstance(given, dict):
            raise row.error(f'found {given!r:.60}. Expected {{"role": ..., "content": ...}}.')
        message = dict(given)
        for key, name in ({"role": "from", "content": "value"} | self._renamed).items():
            if name in message and (key in self._renamed or message.get(key) is None):
                if key not in self._renamed.values() and holds_something(message.get(key)):
                    unread.append(f"the message field {key!r}, which {name!r} replaces")
                message[key] = message.pop(name)
        given_calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        calls = _listed(row.parsed("tool_calls", given_calls))
        flag = self._flag(message, row)
        speaker = message.get("role")
        says_something = calls or not message.keys().isdisjoint({"content", *REASONING_KEYS})
        if speaker is None or not (says_something or len(message) == 1):
            raise row.error(
                f"it has the keys {some_of(map(str, given), 8)}, and needs role and content. "
                "Name them in message_property_mappings."
            )
        if (role := self._roles.get(folded(str(speaker)))) is None:
            raise row.error(
                f"the role {speaker!r} is not known. Use system, user, assistant or tool, or map "
                f"it in the entry: roles: {{user: [{speaker}]}}."
            )
        if folded(str(speaker)) in CALLING_ROLES and not calls:
            calls = _listed(row.parsed("the call", message.pop("content", None)))
        message = {key: value for key, value in message.items() if value is not None}
        message |= {"role": role, "content": _content(message.get("content"), role, row, unread)}
        if role == "assistant":
            message |= _reasoning(message, row, unread)
        if calls:
            message["tool_calls"] = [_call(call, row, unread) for call in calls]
        return message, flag

    def _flag(self, message: Message, row: Row) -> bool | None:
        """Takes the training flags out of a message. It is trained only if all of them say so."""
        named = self._spec.message_field_training
        strict = named or FLAG_KEYS[0]
        if message.get(strict) not in (None, 0, 1):
            raise row.error(f"its training flag is {message[strict]!r:.40}. Expected true, false, 1 or 0.")
        keys = [named] if named else FLAG_KEYS
        flags = [message.pop(key) for key in keys if message.get(key) in (0, 1)]
        return all(flags) if flags else None


def wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A schema in the form `{"type": "function", "function": ...}`."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def _schemas(row: Row, column: str) -> list[dict[str, Any]]:
    tools = [row.parsed(column, tool) for tool in _listed(row.parsed(column, row.use(column)))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise row.error(f"{column} is {tools!r:.60}. Expected a list of JSON schemas.")
    return tools


def _reasoning(message: Message, row: Row, unread: list[str]) -> Message:
    """An answer's reasoning, under every key that a template may read it from."""
    keys = [key for key in REASONING_KEYS if holds_something(message.get(key))]
    if not keys:
        return {}
    first, *others = keys
    unread += [f"the message field {key!r}" for key in others if message[key] != message[first]]
    reasoning = message[first]
    if not isinstance(reasoning, str | int):
        unread.append(f"the message field {first!r}, which is not text")
        return dict.fromkeys(REASONING_KEYS, "")
    return dict.fromkeys(REASONING_KEYS, str(reasoning))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _content(content: Any, role: str, row: Row, unread: list[str]) -> str:
    if isinstance(content, str):
        return content
    parts = _listed(content)
    keys = [_text_key(part) for part in parts]
    if role == "tool" and content is not None:
        # Any other result is data, even an object with a key named `text`.
        is_text = [key and ("type" in part or part.keys() == {"text"}) for part, key in zip(parts, keys, strict=True)]
        if not (parts and all(is_text)):
            return json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part, key in zip(parts, keys, strict=True):
        if not isinstance(part, dict):
            texts.append(row.as_text("content", part))
        elif key:
            texts.append(row.as_text("content", part[key]))
            unread += other_fields(part, {"type", key}, "a text part")
        else:
            raise row.error(f"its content holds {part!r:.60}, and only text can be trained on. Remove that part.")
    return "".join(texts)


def _text_key(part: Any) -> str | None:
    """The key that holds a text part's text; None for any other part."""
    if not isinstance(part, dict) or part.get("type", "text") not in TEXT_PARTS:
        return None
    return next((key for key in TEXT_KEYS if part.get(key) is not None), None)


def _call(call: Any, row: Row, unread: list[str]) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(f'the tool call {call!r:.60} has no name. Expected {{"function": {{"name": ...}}}}.')
    given = function.get("arguments", function.get("parameters"))
    # Some exports encode the arguments twice.
    arguments = row.parsed("arguments", row.parsed("arguments", given)) or {}
    if not isinstance(arguments, dict):
        raise row.error(f"the arguments of {function['name']} are {arguments!r:.60}. Expected a JSON object.")
    unread += other_fields(call | function, CALL_KEYS, "a tool call")
    others = {key: value for key, value in call.items() if value is not None and (function is not call or key == "id")}
    function = {"name": function["name"], "arguments": arguments}
    return {"type": "function", **others, "function": function}
