"""A tokenizer's chat template, and what a few probing chats show of its habits."""

import bisect
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from easydel_core.errors import UserError
from easydel_like.data.messages import Message
from easydel_like.data.tokenizer import Tokenizer

# Stands in for content. From a private-use plane, so that no template trims, escapes or recases it.
HOLE = "\U000f0f0f"
QUESTION_HOLE = "\U000f0f0e"
QUESTION, ANSWER = {"role": "user", "content": QUESTION_HOLE}, {"role": "assistant", "content": HOLE}


class TemplateFault(Exception):
    """The template refuses a chat, or hides where its turns are. The caller knows the row."""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that they have in common."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


class Template:
    def __init__(self, tokenizer: Tokenizer, eot_tokens: Sequence[str]) -> None:
        if not tokenizer.chat_template:
            raise UserError("The data holds chats, and the tokenizer has no chat template. Set chat_template: chatml.")
        self.source = str(tokenizer.chat_template)
        self._tokenizer, self._eot_tokens = tokenizer, eot_tokens
        self._added = _any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        self.call_terminators: set[str] = set()

    def render(self, messages: list[Message], variables: dict[str, Any], invite: bool = False) -> str:
        return self._apply([self._adapted(message) for message in messages], variables, invite)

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
        return _in_form(message, *self._call_form) if "tool_calls" in message else message

    @cached_property
    def _call_form(self) -> tuple[bool, bool]:
        """Whether the template wants a call's arguments as JSON text, and no content as null."""
        call = {"id": "call00001", "type": "function", "function": {"name": "probe", "arguments": {"key": HOLE}}}
        message = {"role": "assistant", "content": "", "tool_calls": [call]}
        for form in ((False, False), (True, False), (False, True), (True, True)):
            try:
                text = self._probe([QUESTION, _in_form(message, *form)])
            except TemplateFault:
                continue
            if HOLE in text and "{'key'" not in text and '\\"key' not in text:  # neither a repr nor escaped twice
                return form
        return False, False

    def _probe(self, messages: list[Message], invite: bool = False) -> str:
        """Some templates refuse a system turn, and some need one."""
        try:
            return self._apply(messages, {}, invite)
        except TemplateFault:
            return self._apply([{"role": "system", "content": "."}, *messages], {}, invite)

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
        return pieces[0].rpartition(QUESTION_HOLE)[2], pieces[1].partition(QUESTION_HOLE)[0], pieces[2]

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
    def _terminator(self) -> re.Pattern[str]:
        return _any_of(filter(None, {*self.terminators, self._tokenizer.eos_token}))

    @cached_property
    def answer_closings(self) -> tuple[str, str]:
        """Of an answer that is not the last, and of the last."""
        _, after_answer, after_last = self._gaps
        return self.closing(after_last, after_answer), self.closing(after_last, after_last)

    @property
    def header_length(self) -> int:
        """The most characters that lie between a question and a plain answer."""
        if_last = self._probe([QUESTION, ANSWER]).partition(HOLE)[0].rpartition(QUESTION_HOLE)[2]
        return max(len(self._gaps[0]), len(if_last))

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

    def last_token(self, closing: str) -> str:
        """The added token at the end of a closing; empty if it ends in plain text."""
        tokens = self._added.findall(closing)
        return tokens[-1] if tokens and closing.endswith(tokens[-1]) else ""


def _in_form(message: Message, as_text: bool, null_content: bool) -> Message:
    def written(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    calls = [call | {"function": written(call["function"])} if as_text else call for call in message["tool_calls"]]
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}
