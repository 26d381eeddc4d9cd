"""Reads a model's turns, and writes the results of its calls, as its chat template has them."""

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from easydel_core.errors import UserError
from easydel_like.assembly.assets import ModelAssets
from easydel_like.console import log
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.sampling.tools.formats import FORMATS, CallFormat

Message = dict[str, Any]
Schema = Mapping[str, Any]
CONTEXT_TOKENS = 32  # of what came before a turn: enough to show that its reasoning is open
PROBE_WORD = "probed"
PROBE_ARGUMENTS = {"count": 3, "code": f" {PROBE_WORD} "}  # the spaces must survive
PROBE_TYPES = {
    "count": {"type": "integer", "description": "A count."},
    "code": {"type": "string", "description": "Some code."},
}
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probes the template.",
        "parameters": {"type": "object", "properties": PROBE_TYPES, "required": []},
    },
}
QUESTION = {"role": "user", "content": "?"}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A tokenizer, with the format that reads back the calls which its chat template writes.

    Attributes:
      variables: Those of the chat template.
      stop_ids: The tokens that end a turn.
      wants_json: Whether the template takes a call's arguments as JSON text.
    """

    tokenizer: Tokenizer
    variables: Mapping[str, Any]
    format: CallFormat
    stop_ids: frozenset[int]
    wants_json: bool

    @classmethod
    def of(cls, assets: ModelAssets, variables: Mapping[str, Any]) -> Self:
        """Tries each format on a call that the template has written.

        Raises:
          UserError: If the template cannot carry a call and its result, or no format reads it.
        """
        read = [(each, each._probed_arguments()) for each in cls._candidates(assets, variables)]
        exact = (each for each, arguments in read if arguments == PROBE_ARGUMENTS)
        near = (each for each, arguments in read if arguments.keys() == PROBE_ARGUMENTS.keys())
        dialect = next(exact, None) or next(near, None)
        if dialect is None:
            raise UserError(
                "The chat template cannot carry tools: it writes no call and result that can be "
                f"read back. The known formats are those of {'; '.join(FORMATS)}. Set "
                "chat_template: chatml_tools, or give the tokenizer a response_template."
            )
        if "Probes" not in dialect.tokenizer.decode(dialect._rendered([QUESTION], [PROBE_SCHEMA])):
            log.warning("The chat template writes no schemas, so describe the tools in the prompt.")
        return dialect

    @classmethod
    def _candidates(cls, assets: ModelAssets, variables: Mapping[str, Any]) -> Iterator[Self]:
        tokenizer = assets.tokenizer
        if tokenizer is None or not tokenizer.chat_template:
            return
        can_read = inspect.signature(tokenizer.apply_chat_template).parameters
        if "sanitize_control_tokens" not in can_read:
            raise UserError("This transformers is too old to parse tool calls. Upgrade it.")
        own = getattr(tokenizer, "response_template", None)
        added = tokenizer.get_added_vocab()
        for each in [*([CallFormat(own)] if own else []), *FORMATS.values()]:
            stop_ids = frozenset([*assets.stop_ids, *(added[x] for x in each.ends if x in added)])
            for wants_json in (False, True):
                yield cls(tokenizer, variables, each, stop_ids, wants_json)

    def message(self, before: list[int], turn: list[int], schemas: Sequence[Schema]) -> Message:
        """Parses a turn. If it was cut short in a call, or one is malformed, it is all content."""
        has_ended = turn[-1] in self.stop_ids
        written = turn[:-1] if has_ended else turn
        plain = {
            "role": "assistant",
            "content": self.tokenizer.decode(written, skip_special_tokens=True),
        }
        is_ours = self.format in FORMATS.values()
        try:
            parsed = self.tokenizer.parse_response(
                written if is_ours else turn,
                self.format.template,
                prefix=before[-CONTEXT_TOKENS:] if is_ours else before,
                tools=list(schemas),
            )
            calls = list(map(_checked_call, parsed.pop("tool_calls", None) or ()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return plain
        content = str(parsed.get("content", "")).strip()
        has_lost_a_call = self.format.opening and self.format.opening in content
        if has_lost_a_call or (calls and not has_ended) or not (parsed or calls):
            return plain
        return plain | parsed | {"content": content} | ({"tool_calls": calls} if calls else {})

    def reply(self, results: Sequence[Message]) -> list[int]:
        """Returns the tokens between a turn that called and the next turn. Results stay text."""
        ids = self._rendered(self._stand_in(results))
        return ids[self._end_of_call(ids) :]

    def _stand_in(self, results: Sequence[Message]) -> list[Message]:
        """Returns a chat that has these results. The real turns are never rendered again."""
        arguments = json.dumps(PROBE_ARGUMENTS) if self.wants_json else PROBE_ARGUMENTS
        call = {
            "type": "function",
            "function": {"name": results[0]["name"], "arguments": arguments},
        }
        return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]

    def _rendered(self, chat: list[Message], schemas: list[Any] | None = None) -> list[int]:
        options = {"add_generation_prompt": True, "return_dict": False}
        options |= {"tokenize": True, "sanitize_control_tokens": True}
        return self.tokenizer.apply_chat_template(chat, schemas, **{**self.variables, **options})

    def _end_of_call(self, ids: list[int]) -> int:
        ends = (place + 1 for place, token in enumerate(ids) if token in self.stop_ids)
        return next(end for end in ends if PROBE_WORD in self.tokenizer.decode(ids[:end]))

    def _probed_arguments(self) -> dict[str, Any]:
        """Returns what is read back of a call, or nothing if it or its result is lost."""
        result = {"role": "tool", "name": "probe", "content": "1234567"}
        try:
            ids = self._rendered(self._stand_in([result]))
            start = common_prefix_length(self._rendered([QUESTION]), ids)
            end = self._end_of_call(ids)
        except Exception:  # a template is a program, and can fail in any way
            return {}
        calls = self.message(ids[:start], ids[start:end], [PROBE_SCHEMA]).get("tool_calls")
        shows_result = result["content"] in self.tokenizer.decode(ids[end:])
        return calls[0]["function"]["arguments"] if calls and shows_result else {}


def _checked_call(call: Message) -> Message:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("a call has a name, and its arguments by name")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
