"""The many ways to write a chat, reduced to the one that templates take."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from easydel_core.errors import some_of
from easydel_like.config import DatasetSpec
from easydel_like.data.chat.reasoning import REASONING_KEYS
from easydel_like.data.findings import holds_something, other_fields
from easydel_like.data.images.parts import IMAGE, OTHER_MEDIA, image_in, is_image_part, with_column
from easydel_like.data.reading.row import Row, folded

Message = dict[str, Any]  # with `role` and `content`, as transformers takes it
Variables = dict[str, Any]  # for the template, `tools` among them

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
SHAREGPT_KEYS = {"role": "from", "content": "value"}
TEXT_PARTS = ("text", "input_text", "output_text")
TEXT_KEYS = ("text", "value", "content")  # of a text part
FIRST_FLAG_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask")
FLAG_KEYS = (*FIRST_FLAG_KEYS, "loss_weight", "loss_scale")
CALL_KEYS = {"id", "type", "index", "function", "name", "arguments", "parameters"}


class Chat(NamedTuple):
    """A row's messages in the usual form, and which of them are trained."""

    messages: list[Message]
    trained: list[bool]
    variables: Variables
    unread: list[str]  # what the messages hold that no template is given
    has_flags: bool  # some message says that it is not to be trained, or has a weight
    weights: Mapping[int, float] = {}  # by the message's index, where they are not 1
    images: Sequence[Any] = ()  # as the row gives them; the contents have `IMAGE` for each


class ChatReader:
    """Reads the chats of one entry, under its names for roles and keys."""

    def __init__(
        self, spec: DatasetSpec, data_version: int = 2, reads_images: bool = False
    ) -> None:
        self._reads_images = reads_images
        self._spec = spec
        self._data_version = data_version
        own_roles = {role: (role, *names) for role, names in spec.roles.items()}
        self._roles = {
            folded(name): role
            for table in (ROLES, own_roles)
            for role, names in table.items()
            for name in names
        }
        for name in spec.roles_to_train:
            self._roles.setdefault(folded(name), name)
        self._trained_roles = {self._roles[folded(name)] for name in spec.roles_to_train}
        older = {"role": spec.message_field_role, "content": spec.message_field_content}
        self._renamed = {key: name for key, name in older.items() if name}
        self._renamed |= spec.message_property_mappings

    def read(self, row: Row, context: list[Any], turns: list[Any]) -> Chat:
        """Returns the chat of `context` and then `turns`. The context is never supervised."""
        messages: list[Message] = []
        trained = []
        unread: list[str] = []
        has_flags = False
        weights = {}
        images: list[Any] | None = [] if self._reads_images else None
        for number, given in enumerate([*context, *turns], start=1):
            message = self._plain_message(given)
            flag = None
            if message is None:
                place = Row(row.fields, f"{row.where}, message {number}")
                message, flag = self._message(given, place, unread, images)
            if message["role"] == "system" and self._spec.drop_system_message:
                continue
            is_trained = message["role"] in self._trained_roles
            if flag and message["role"] == "tool" and not is_trained:
                unread.append("the loss flag of a tool's result, which is never trained")
            elif flag is not None:
                has_flags |= (is_trained and not flag) or flag not in (0, 1)
                is_trained = flag > 0
                if flag not in (0, 1):
                    weights[len(messages)] = flag
            messages.append(message)
            trained.append(is_trained and number > len(context))
        if system := self._system_column(row, messages):
            messages.insert(0, {"role": "system", "content": system})
            trained.insert(0, "system" in self._trained_roles)
            weights = {index + 1: weight for index, weight in weights.items()}
        found = [] if images is None else with_column(row, messages, images)
        return Chat(messages, trained, self._variables(row), unread, has_flags, weights, found)

    def _system_column(self, row: Row, messages: list[Message]) -> str:
        """Returns the row's system prompt, if it has one that is to open the chat."""
        column = self._spec.field_system
        if column not in row.fields:
            return ""
        system_turns = [message["content"] for message in messages if message["role"] == "system"]
        if self._spec.drop_system_message or row.fields[column] in system_turns:
            row.use(column)
            return ""
        return row.text(column, optional=True) if messages and not system_turns else ""

    def _variables(self, row: Row) -> Variables:
        own = row.parsed("chat_template_kwargs", row.use("chat_template_kwargs")) or {}
        if not isinstance(own, dict):
            raise row.error(f"chat_template_kwargs is {own!r:.60}. Expected keys and values.")
        variables = self._spec.chat_template_kwargs | own
        tools = _schemas(row, self._spec.field_tools)
        if not tools:  # OpenAI's older spelling
            tools = [wrapped_tool(function) for function in _schemas(row, "functions")]
        if tools:
            variables["tools"] = tools
        return variables

    def _plain_message(self, given: object) -> Message | None:
        """Returns a message of just a known role and a text, as most are, and None for others."""
        if self._renamed or not isinstance(given, dict) or len(given) != 2:
            return None
        speaker = given.get("role")
        content = given.get("content")
        if not isinstance(speaker, str) or not isinstance(content, str):
            return None
        if speaker not in self._roles or speaker in CALLING_ROLES:
            return None
        return given | {"role": self._roles[speaker]}

    def _message(
        self, given: object, row: Row, unread: list[str], images: list[Any] | None
    ) -> tuple[Message, float | None]:
        """Returns any message in the usual form, and its training flag or weight.

        Its images are added to `images`, which is None if the model reads none.
        """
        if not isinstance(given, dict):
            raise row.error(f'found {given!r:.60}. Expected {{"role": ..., "content": ...}}.')
        message = self._with_usual_keys(given, unread)
        given_calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        calls = _listed(row.parsed("tool_calls", given_calls))
        flag = self._pop_flag(message, row)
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
        message["role"] = role
        message["content"] = _content(message.get("content"), role, row, unread, images)
        if role == "assistant":
            message |= _reasoning(message, unread)
        if calls:
            message["tool_calls"] = [_call(call, row, unread) for call in calls]
        return message, flag

    def _with_usual_keys(self, given: Message, unread: list[str]) -> Message:
        """Returns a copy of a message, with the data's names for its keys replaced."""
        message = dict(given)
        for key, name in (SHAREGPT_KEYS | self._renamed).items():
            if name in message and (key in self._renamed or message.get(key) is None):
                if key not in self._renamed.values() and holds_something(message.get(key)):
                    unread.append(f"the message field {key!r}, which {name!r} replaces")
                message[key] = message.pop(name)
        return message

    def _pop_flag(self, message: Message, row: Row) -> float | None:
        """Takes the training flags and the weight out of a message, and returns their product."""
        named = self._spec.message_field_training
        keys = [named] if named else list(FLAG_KEYS)
        if self._data_version == 1 and not named:  # only `weight` could hold a fraction
            keys = [x for x in FIRST_FLAG_KEYS if x == "weight" or message.get(x) in (0, 1)]
        given = {key: message.pop(key) for key in keys if message.get(key) is not None}
        flags = [row.as_weight(f"its {key}", value) for key, value in given.items()]
        return math.prod(set(flags)) if flags else None  # one weight may stand under two names


def speaker_of(message: object) -> object:
    """Returns the role that a message names, as the row spells it."""
    return message.get("role", message.get("from")) if isinstance(message, dict) else None


def wrapped_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a schema in the form `{"type": "function", "function": ...}`."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def _schemas(row: Row, column: str) -> list[dict[str, Any]]:
    if column not in row.fields:
        return []
    tools = [row.parsed(column, tool) for tool in _listed(row.parsed(column, row.use(column)))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise row.error(f"{column} is {tools!r:.60}. Expected a list of JSON schemas.")
    return tools


def _reasoning(message: Message, unread: list[str]) -> Message:
    """Returns an answer's reasoning, under every key that a template may read it from."""
    keys = [key for key in REASONING_KEYS if holds_something(message.get(key))]
    if not keys:
        return {}
    first, *others = keys
    reasoning = message[first]
    unread += [f"the message field {key!r}" for key in others if message[key] != reasoning]
    if not isinstance(reasoning, str | int):
        unread.append(f"the message field {first!r}, which is not text")
        return dict.fromkeys(REASONING_KEYS, "")
    return dict.fromkeys(REASONING_KEYS, str(reasoning))


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _content(
    content: object, role: str, row: Row, unread: list[str], images: list[Any] | None
) -> str:
    """Returns a message's content as one text."""
    if isinstance(content, str):
        return content
    parts = _listed(content)
    is_text = parts and all(map(_is_surely_text, parts))
    if role == "tool" and content is not None and not is_text:
        return json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(row.as_text("content", part))
        elif images is not None and role != "assistant" and is_image_part(part):
            images.append(image_in(part))
            texts.append(IMAGE)
        elif kind := next((x for x in OTHER_MEDIA if x in str(part.get("type"))), None):
            raise row.error(f"it holds {kind}, which cannot be trained on. Remove that part.")
        elif key := _text_key(part):
            texts.append(row.as_text("content", part[key]))
            unread += other_fields(part, {"type", key}, "a text part")
        else:
            raise row.error(
                f"its content holds {part!r:.60}, and only text can be trained on. "
                "Remove that part."
            )
    return "".join(texts)


def _is_surely_text(part: Any) -> bool:
    """Whether a part of a tool's result is text. Data may have a key named `text` too."""
    return _text_key(part) is not None and ("type" in part or part.keys() == {"text"})


def _text_key(part: object) -> str | None:
    """Returns the key that holds a text part's text, or None for any other part."""
    if not isinstance(part, dict) or part.get("type", "text") not in TEXT_PARTS:
        return None
    return next((key for key in TEXT_KEYS if part.get(key) is not None), None)


def _call(call: Any, row: Row, unread: list[str]) -> dict[str, Any]:
    """Returns a call in OpenAI's form, with its arguments as a dict."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error(
            f'the tool call {call!r:.60} has no name. Expected {{"function": {{"name": ...}}}}.'
        )
    name = function["name"]
    given = function.get("arguments", function.get("parameters"))
    # Some exports encode the arguments twice.
    arguments = row.parsed("arguments", row.parsed("arguments", given)) or {}
    if not isinstance(arguments, dict):
        raise row.error(f"the arguments of {name} are {arguments!r:.60}. Expected a JSON object.")
    unread += other_fields(call | function, CALL_KEYS, "a tool call")
    kept_keys = ["id"] if function is call else list(call)
    others = {key: call[key] for key in kept_keys if call.get(key) is not None}
    return {"type": "function", **others, "function": {"name": name, "arguments": arguments}}
