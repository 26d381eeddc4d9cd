"""Renders chats with a tokenizer's template, giving it each message in the form that it takes."""

import itertools
import re
from collections.abc import Collection, Sequence
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.data.chat.calls import CALL_FORMATS, CallFormat, with_short_ids
from easydel_like.data.chat.dates import FIXED_CLOCK, date_variables, writes_date
from easydel_like.data.chat.messages import Message, Variables, wrapped_tool
from easydel_like.data.chat.probes import (
    ANSWER,
    ANSWER_MARK,
    CALL,
    QUESTION,
    QUESTION_MARK,
    RESULT,
    RESULT_MARK,
)
from easydel_like.data.chat.reasoning import REASONING_KEYS, split_reasoning, tags_of
from easydel_like.data.draft import Span
from easydel_like.data.images.imager import imager_of
from easydel_like.data.images.parts import with_image_parts
from easydel_like.data.matching import any_of
from easydel_like.data.reading.row import Row
from easydel_like.data.tokenizer import Tokenizer

GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
GENERATION_MARK = "\U000f0f0c"
# transformers takes null fields out of `messages`, but leaves other variables as they are.
RESTORE_NULLS = "{% set messages = messages_with_nulls %}\n"
# The roles whose content a template may want as a list of parts, the most usual first.
PART_ROLES: list[set[str]] = [set(), {"user", "tool"}, {"assistant"}, {"user", "tool", "assistant"}]


class TemplateFault(Exception):
    """The template refuses a chat, or hides where its turns are. The caller knows the row."""

    def about(self, row: Row) -> UserError:
        return row.error(f"{self}. Mend the row, or choose another chat_template.")


class RoleTokens(NamedTuple):
    """The tokens that open the next turn, in a template that ends an answer with nothing else."""

    after_answer: str
    after_call: str


class Renderer:
    """A tokenizer's chat template. What it needs is learnt by rendering probes, when first needed.

    A template that writes the date is given `today`, or else the day on which this is made.

    Attributes:
      source: The template's Jinja text.
      reasoning_tags: The tags that it puts around reasoning, if it knows any.
    """

    def __init__(
        self, tokenizer: Tokenizer, eot_tokens: Sequence[str] = (), today: date | None = None
    ) -> None:
        given = tokenizer.chat_template
        if not given:
            raise UserError(
                "The data holds chats, and the tokenizer has no chat template. "
                "Set chat_template: chatml."
            )
        self.source: str = "".join(given.values()) if isinstance(given, dict) else given
        self.reasoning_tags = tags_of(self.source)
        self._tokenizer = tokenizer
        self._eot_tokens = eot_tokens
        self._reads_images = imager_of(tokenizer) is not None
        self._clock = date_variables(today or date.today()) if writes_date(tokenizer) else {}
        self._added_token = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._has_markers = GENERATION_TAG.search(self.source) is not None
        self._knows_developer = "developer" in self.source

    def render(self, messages: list[Message], variables: Variables, prompt: bool = False) -> str:
        """Returns the text of a chat. `prompt` adds the generation prompt."""
        if self._wants_short_ids:
            messages = with_short_ids(messages)
        if variables.get("tools") and self._wants_wrapped_tools:
            variables = variables | {"tools": [wrapped_tool(tool) for tool in variables["tools"]]}
        return self._render([self._adapted(message) for message in messages], variables, prompt)

    def generation_spans(
        self, messages: list[Message], variables: Variables, text: str
    ) -> list[Span] | None:
        """Returns the spans of a chat's text between `{% generation %}` markers, if it has any."""
        if not self._has_markers:
            return None
        source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        if not GENERATION_TAG.search(source):
            return None
        # transformers' own positions are wrong inside a macro, and take quadratic time.
        marking = {"chat_template": GENERATION_TAG.sub(_marking_tag, source)}
        pieces = self.render(messages, variables | marking).split(GENERATION_MARK)
        if "".join(pieces) != text or len(pieces) % 2 == 0:
            raise TemplateFault("the chat template's generation markers cannot be followed")
        marks = list(itertools.accumulate(map(len, pieces)))
        return [Span(start, end) for start, end in zip(marks[::2], marks[1::2], strict=False)]

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the last answer keeps the reasoning in its field."""
        return RESULT_MARK in self._try(ANSWER | dict.fromkeys(REASONING_KEYS, RESULT_MARK))

    @cached_property
    def writes_text_beside_call(self) -> bool:
        """Whether the last answer keeps its content when it also holds a call."""
        return RESULT_MARK in self._try(self._call | {"content": RESULT_MARK})

    @cached_property
    def drops_arguments(self) -> bool:
        """Whether a call is written without its arguments."""
        text = self._try(self._call)
        return bool(text) and ANSWER_MARK not in text

    @cached_property
    def role_tokens(self) -> RoleTokens | None:
        """The tokens that end a turn if, as in GLM's template, they are those of the next role.

        A model stops by writing one, so a chat's last answer is given one too.
        """
        roles = self._part_roles
        text = self._try_as_given([QUESTION, ANSWER, QUESTION, ANSWER], roles)
        pieces = text.split(ANSWER_MARK)
        if self._has_markers or len(pieces) != 3:
            return None
        before_answer, after_answer, after_last = pieces
        found = self._added_token.match(after_answer)
        if after_last or not found:
            return None
        token = found[0]
        also_follows_questions = token in before_answer.rpartition(QUESTION_MARK)[2]
        is_unwanted = self._eot_tokens and token not in self._eot_tokens
        if also_follows_questions or is_unwanted or token == self._tokenizer.eos_token:
            return None
        # What a result adds to a chat that ends with its call starts with the result's token.
        with_call = self._try_as_given([QUESTION, self._call], roles)
        with_result = self._try_as_given([QUESTION, self._call, RESULT], roles)
        found = self._added_token.match(with_result.removeprefix(with_call))
        is_continued = with_call and with_result.startswith(with_call)
        return RoleTokens(token, after_call=found[0] if found and is_continued else token)

    def _adapted(self, message: Message) -> Message:
        """Returns a message with its role, reasoning and calls as the template takes them."""
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": "system"}
        has_field = message.get(REASONING_KEYS[0])
        if message["role"] == "assistant" and not has_field and self._wants_reasoning_field:
            split = split_reasoning(message["content"], self.reasoning_tags)
            if split.closing:
                fields = dict.fromkeys(REASONING_KEYS, split.reasoning.strip())
                message = message | fields | {"content": split.answer.lstrip()}
        return self._call_format.apply(message) if "tool_calls" in message else message

    def _render(self, messages: list[Message], variables: Variables, prompt: bool) -> str:
        """Renders messages that are already adapted."""
        text = self._apply(messages, variables, prompt, self._part_roles)
        last = messages[-1]
        if prompt or last["role"] != "assistant" or not self.role_tokens:
            return text
        if "tool_calls" in last:
            return text + self.role_tokens.after_call
        return text + self.role_tokens.after_answer

    def _apply(
        self,
        messages: list[Message],
        variables: Variables,
        prompt: bool,
        part_roles: Collection[str],
    ) -> str:
        """Calls transformers, with the content of `part_roles` as lists of parts."""
        if self._reads_images:
            messages = [with_image_parts(message) for message in messages]
        if part_roles:
            messages = [_with_parts(message, part_roles) for message in messages]
        preamble = FIXED_CLOCK if self._clock else ""
        if any(message.get("content", "") is None for message in messages):
            preamble += RESTORE_NULLS
            variables = variables | {"messages_with_nulls": messages}
        try:
            if preamble:
                given = variables.get("chat_template")
                source = self._tokenizer.get_chat_template(given, variables.get("tools"))
                variables = variables | self._clock | {"chat_template": preamble + source}
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFault(f"the chat template fails on this chat ({error})") from None

    def _probe(
        self, messages: list[Message], prompt: bool = False, variables: Variables | None = None
    ) -> str:
        """Renders a probe. Some templates refuse a system turn, and some need one."""
        try:
            return self._render(messages, variables or {}, prompt)
        except TemplateFault:
            system = {"role": "system", "content": "."}
            return self._render([system, *messages], variables or {}, prompt)

    def _try(self, *messages: Message, **variables: Any) -> str:
        """Returns the text of a question and these messages, or "" if the template refuses."""
        try:
            return self._probe([QUESTION, *messages], variables=variables)
        except TemplateFault:
            return ""

    def _try_as_given(self, messages: list[Message], part_roles: Collection[str]) -> str:
        """Returns the template's own text, with no token added, or "" if it refuses."""
        for start in ([], [{"role": "system", "content": "."}]):
            try:
                return self._apply(start + messages, {}, False, part_roles)
            except TemplateFault:
                continue
        return ""

    @cached_property
    def _part_roles(self) -> set[str]:
        """The roles whose text is written only as a list of parts, as in multimodal templates."""

        def writes(marks: str, messages: list[Message], roles: set[str]) -> bool:
            text = self._try_as_given(messages, roles)
            return all(mark in text for mark in marks)

        system = {"role": "system", "content": RESULT_MARK}
        for roles in PART_ROLES:
            with_system = roles | {"system"}
            takes_text = writes(RESULT_MARK, [system, QUESTION], roles)
            if not takes_text and writes(RESULT_MARK, [system, QUESTION], with_system):
                roles = with_system
            if writes(QUESTION_MARK + ANSWER_MARK, [QUESTION, ANSWER], roles):
                return roles
        return set()

    @cached_property
    def _call_format(self) -> CallFormat:
        for call_format in CALL_FORMATS:
            text = self._try_as_given([QUESTION, call_format.apply(CALL)], self._part_roles)
            is_garbled = "{'key'" in text or '\\"key' in text  # a repr, or escaped twice
            if ANSWER_MARK in text and not is_garbled:
                return call_format
        return CALL_FORMATS[0]

    @cached_property
    def _call(self) -> Message:
        """The probe's call, as the template takes it."""
        return self._call_format.apply(CALL)

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Whether a call is refused unless its id has nine characters, as by Mistral's."""
        if "tool_call_id" not in self.source:
            return False
        calls = [call | {"id": "call_with_a_long_id"} for call in self._call["tool_calls"]]
        return bool(self._try(self._call)) and not self._try(self._call | {"tool_calls": calls})

    @cached_property
    def _wants_wrapped_tools(self) -> bool:
        """Whether the template finds a schema only under the key `function`."""
        parameters = {"type": "object", "properties": {}}
        tool = {"name": ANSWER_MARK, "description": ".", "parameters": parameters}
        is_read_bare = ANSWER_MARK in self._try(tools=[tool])
        return not is_read_bare and ANSWER_MARK in self._try(tools=[wrapped_tool(tool)])

    @cached_property
    def _wants_reasoning_field(self) -> bool:
        """Whether reasoning left in the content would follow an empty block of the template's."""
        tags = self.reasoning_tags
        if tags is None or not self.writes_reasoning:
            return False
        text = self._try(ANSWER | {"content": tags.around(RESULT_MARK) + ANSWER_MARK})
        before_reasoning = text.partition(QUESTION_MARK)[2].partition(RESULT_MARK)[0]
        return tags.closing in before_reasoning


def _with_parts(message: Message, roles: Collection[str]) -> Message:
    if message["role"] not in roles or not isinstance(message.get("content"), str):
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _marking_tag(tag: re.Match[str]) -> str:
    """Returns a generation tag that also writes a mark, and trims the space around it as before."""
    left, is_end, right = tag.groups()
    if is_end:
        return f"{{%{left} if true %}}{GENERATION_MARK}{{% endif %}}{{% endgeneration {right}%}}"
    return f"{{%{left} generation %}}{{% if true %}}{GENERATION_MARK}{{% endif {right}%}}"
