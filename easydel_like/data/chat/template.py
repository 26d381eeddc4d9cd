"""A tokenizer's chat template, and what a few probing chats show of its habits."""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.data.chat.calls import CallForm, with_short_ids
from easydel_like.data.chat.messages import Message, wrapped_tool
from easydel_like.data.chat.reasoning import REASONING_KEYS, split_reasoning, tags_of
from easydel_like.data.draft import Span
from easydel_like.data.tokenizer import Tokenizer

# Stands in for content. From a private-use plane, so that no template trims, escapes or recases it.
HOLE = "\U000f0f0f"
QUESTION_HOLE = "\U000f0f0e"
RESULT_HOLE = "\U000f0f0d"
QUESTION = {"role": "user", "content": QUESTION_HOLE}
ANSWER = {"role": "assistant", "content": HOLE}
PROBE_ID = "call00001"
PROBE_FUNCTION = {"name": "probe", "arguments": {"key": HOLE}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": PROBE_ID, "type": "function", "function": PROBE_FUNCTION}],
}
RESULT = {"role": "tool", "content": RESULT_HOLE, "name": "probe", "tool_call_id": PROBE_ID}

GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
GENERATION_MARK = "\U000f0f0c"


class Header(NamedTuple):
    """What a template writes between the text of one turn and that of an answer."""

    common: str  # the start of all the rest
    prompt: str | None  # what the generation prompt adds; None if the template has none
    openings: list[str]  # what an earlier answer adds, and what the last does


class Headers(NamedTuple):
    after_question: Header
    after_result: Header


class TemplateFault(Exception):
    """The template refuses a chat, or hides where its turns are. The caller knows the row."""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that they have in common."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the tokens, the longest first."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Template:
    def __init__(self, tokenizer: Tokenizer, eot_tokens: Sequence[str]) -> None:
        if not tokenizer.chat_template:
            raise UserError("The data holds chats, and the tokenizer has no chat template. Set chat_template: chatml.")
        given = tokenizer.chat_template
        self.source = "".join(given.values()) if isinstance(given, dict) else given
        self.eos_token: str | None = tokenizer.eos_token
        self.reasoning_tags = tags_of(self.source)
        self.inner_tokens: set[str] = set()  # terminators that trained answers go on after
        self._tokenizer = tokenizer
        self._eot_tokens = eot_tokens
        self._added = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self._has_markers = GENERATION_TAG.search(self.source) is not None
        self._last_headers: tuple[dict[str, Any], Headers] | None = None
        self.skeleton = lru_cache(maxsize=256)(self._skeleton)

    def render(self, messages: list[Message], variables: dict[str, Any], invite: bool = False) -> str:
        """Renders a chat in the template's own form. `invite` adds the generation prompt."""
        if self._wants_short_ids:
            messages = with_short_ids(messages)
        if variables.get("tools") and self._wants_wrapped_tools:
            variables = variables | {"tools": [wrapped_tool(tool) for tool in variables["tools"]]}
        return self._apply([self._adapted(message) for message in messages], variables, invite)

    def generation_spans(self, messages: list[Message], variables: dict[str, Any], text: str) -> list[Span] | None:
        """The stretches of a chat's text between `{% generation %}` markers; None with none."""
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
        ends = list(itertools.accumulate(map(len, pieces)))
        return list(zip(ends[::2], ends[1::2], strict=False))

    def _apply(self, messages: list[Message], variables: dict[str, Any], invite: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=invite, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateFault(f"the chat template fails on this chat ({error})") from None

    def _adapted(self, message: Message) -> Message:
        if message["role"] == "developer" and "developer" not in self.source:
            return message | {"role": "system"}
        has_field = bool(message.get(REASONING_KEYS[0]))
        if message["role"] == "assistant" and not has_field and self._wants_reasoning_field:
            split = split_reasoning(message["content"], self.reasoning_tags)
            if split.closing:
                fields = dict.fromkeys(REASONING_KEYS, split.reasoning.strip())
                message = message | fields | {"content": split.answer.lstrip()}
        return self._call_form.of(message) if "tool_calls" in message else message

    def _skeleton(self, roles: tuple[str, ...]) -> list[str]:
        """The template's own text around the contents of a chat with these roles."""
        return self.render([{"role": role, "content": HOLE} for role in roles], {}).split(HOLE)

    def _probe(self, messages: list[Message], invite: bool = False, variables: dict[str, Any] | None = None) -> str:
        """Some templates refuse a system turn, and some need one."""
        try:
            return self._apply(messages, variables or {}, invite)
        except TemplateFault:
            system = {"role": "system", "content": "."}
            return self._apply([system, *messages], variables or {}, invite)

    def _tried(self, *messages: Message, **variables: Any) -> str:
        """What the template writes for a question and these messages; empty if it refuses them."""
        try:
            return self._probe([QUESTION, *messages], variables=variables)
        except TemplateFault:
            return ""

    @cached_property
    def _call_form(self) -> CallForm:
        for null_content, as_text in itertools.product((False, True), repeat=2):
            form = CallForm(as_text, null_content)
            text = self._tried(form.of(CALL))
            is_garbled = "{'key'" in text or '\\"key' in text  # a repr, or escaped twice
            if HOLE in text and not is_garbled:
                return form
        return CallForm(as_text=False, null_content=False)

    @cached_property
    def _call(self) -> Message:
        return self._call_form.of(CALL)

    @cached_property
    def _wants_short_ids(self) -> bool:
        """Mistral's templates refuse a call unless its id has nine characters."""
        if "tool_call_id" not in self.source:
            return False
        calls = [call | {"id": "call_with_a_long_id"} for call in self._call["tool_calls"]]
        return bool(self._tried(self._call)) and not self._tried(self._call | {"tool_calls": calls})

    @cached_property
    def _wants_wrapped_tools(self) -> bool:
        """Whether the template finds a schema only under the key `function`."""
        parameters = {"type": "object", "properties": {}}
        tool = {"name": HOLE, "description": ".", "parameters": parameters}
        is_read_bare = HOLE in self._tried(tools=[tool])
        return not is_read_bare and HOLE in self._tried(tools=[wrapped_tool(tool)])

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the last answer keeps the reasoning in its field."""
        return RESULT_HOLE in self._tried(ANSWER | dict.fromkeys(REASONING_KEYS, RESULT_HOLE))

    @cached_property
    def writes_text_beside_call(self) -> bool:
        """Whether the last answer keeps its content when it also holds a call."""
        return RESULT_HOLE in self._tried(self._call | {"content": RESULT_HOLE})

    @cached_property
    def drops_arguments(self) -> bool:
        text = self._tried(self._call)
        return bool(text) and HOLE not in text

    @cached_property
    def _wants_reasoning_field(self) -> bool:
        """Whether reasoning left in the content would follow an empty block of the template's."""
        tags = self.reasoning_tags
        if tags is None or not self.writes_reasoning:
            return False
        text = self._tried(ANSWER | {"content": tags.around(RESULT_HOLE) + HOLE})
        return tags.closing in text.partition(QUESTION_HOLE)[2].partition(RESULT_HOLE)[0]

    def headers(self, variables: dict[str, Any]) -> Headers:
        """The headers of answers, which variables such as `enable_thinking` may change."""
        variables = {name: value for name, value in variables.items() if name != "tools"}
        if self._last_headers is None or self._last_headers[0] != variables:
            after_question = after_result = self._header([QUESTION], variables)
            with contextlib.suppress(TemplateFault):  # the template takes no tools
                after_result = self._header([QUESTION, self._call, RESULT], variables)
            self._last_headers = variables, Headers(after_question, after_result)
        return self._last_headers[1]

    def _header(self, before: list[Message], variables: dict[str, Any]) -> Header:
        def written_after(*messages: Message, invite: bool = False) -> str:
            text = self._probe([*before, *messages], invite, variables)
            _, hole, after = text.partition(before[-1]["content"])
            if not hole:
                raise TemplateFault(f"the chat template leaves out {before[-1]['role']} turns")
            return after.partition(HOLE)[0]

        openings = [written_after(ANSWER, QUESTION, ANSWER), written_after(ANSWER)]
        prompt = written_after(invite=True)
        usual = openings[0][: shared_length(*openings)]
        common = usual[: shared_length(usual, prompt)]
        # With no generation prompt at all, a header is still not the model's to write.
        has_prompt = bool(self.invitation) or not openings[-1][len(common) :].strip()
        if not has_prompt:
            common = usual
        common = re.sub(r"<[^<>\s]*$", "", common)  # not half of a tag
        return Header(
            common=common,
            prompt=prompt[len(common) :] if has_prompt else None,
            openings=[opening[len(common) :] for opening in openings],
        )

    @cached_property
    def invitation(self) -> str:
        """What `add_generation_prompt` appends."""
        plain, inviting = self._probe([QUESTION]), self._probe([QUESTION], invite=True)
        return inviting[shared_length(plain, inviting) :]

    @cached_property
    def _gaps(self) -> tuple[str, str, str]:
        """What follows a question, an answer that is not the last, and the last answer."""
        pieces = self._probe([QUESTION, ANSWER, QUESTION, ANSWER]).split(HOLE)
        if len(pieces) != 3:
            raise TemplateFault("the chat template does not write each answer once, so answers cannot be found")
        return (
            pieces[0].rpartition(QUESTION_HOLE)[2],
            pieces[1].partition(QUESTION_HOLE)[0],
            pieces[2],
        )

    @cached_property
    def terminators(self) -> set[str]:
        """The tokens with which the template ends an answer."""
        if self._eot_tokens:
            return set(self._eot_tokens)
        after_question, after_answer, after_last = self._gaps
        always = self._added.findall(after_last[: shared_length(after_answer, after_last)])
        if always:
            return {self._tokenizer.eos_token if self._tokenizer.eos_token in always else always[0]}
        found = set(self._added.findall(after_last)[:1])
        # Earlier answers may end differently. A token that also ends questions, and opens no header, is a terminator.
        if earlier := self._added.match(after_answer.lstrip()):
            opens_header = self.invitation.lstrip().startswith(earlier[0]) or not self.invitation
            if after_question.lstrip().startswith(earlier[0]) and not opens_header:
                found.add(earlier[0])
        return found

    @cached_property
    def call_ending(self) -> tuple[str, str]:
        """What closes a call after its last argument, and what follows up to the result."""
        if_last = self._tried(self._call).rpartition(HOLE)[2]
        following = self._tried(self._call, RESULT, ANSWER | {"content": "."})
        following = following.rpartition(HOLE)[2].partition(RESULT_HOLE)[0] or if_last
        closing = self.closing(if_last, following)
        return closing, following[len(closing) :]

    @cached_property
    def call_terminators(self) -> set[str]:
        """The token with which the template ends a call, if it ends answers with one too."""
        if not self.terminators or HOLE not in self._tried(self._call):
            return set()
        closing, _ = self.call_ending
        return {token for token in self._added.findall(closing)[-1:] if closing.endswith(token)}

    def terminator_pattern(self, of_calls: bool = False) -> re.Pattern[str]:
        """Matches the tokens that end an answer or, with `of_calls`, an answer or a call."""
        return self._call_terminator if of_calls else self._terminator

    @cached_property
    def _terminator(self) -> re.Pattern[str]:
        return any_of(filter(None, {*self.terminators, self.eos_token}))

    @cached_property
    def _call_terminator(self) -> re.Pattern[str]:
        return any_of(filter(None, {*self.terminators, *self.call_terminators, self.eos_token}))

    @cached_property
    def answer_closings(self) -> tuple[str, str]:
        """Of an answer that is not the last, and of the last."""
        _, after_answer, after_last = self._gaps
        return self.closing(after_last, after_answer), self.closing(after_last, after_last)

    def closing(self, if_last: str, following: str) -> str:
        """The start of `following` that belongs to the turn before it, given what follows that turn when it is last."""
        shared = shared_length(if_last, following)
        if (found := self._terminator.search(following)) and found.start() <= shared:
            return following[: found.end()]
        for token in self._added.finditer(following):
            if token.end() > shared:
                shared = min(shared, token.start())
                break
        return following[:shared].rstrip() or following[:shared]


def _marking_tag(tag: re.Match[str]) -> str:
    """A generation tag that also writes a mark, and trims the space around it as before."""
    left, is_end, right = tag.groups()
    if is_end:
        return f"{{%{left} if true %}}{GENERATION_MARK}{{% endif %}}{{% endgeneration {right}%}}"
    return f"{{%{left} generation %}}{{% if true %}}{GENERATION_MARK}{{% endif {right}%}}"
