"""What a chat template writes around an answer: the header before it, and the ending after it."""

import contextlib
import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache
from typing import NamedTuple

from easydel_like.data.chat.messages import Message, Variables
from easydel_like.data.chat.probes import (
    ANSWER,
    ANSWER_MARK,
    QUESTION,
    QUESTION_MARK,
    RESULT,
    RESULT_MARK,
)
from easydel_like.data.chat.reasoning import REASONING_KEYS, Marks
from easydel_like.data.chat.renderer import Renderer, TemplateFault
from easydel_like.data.matching import any_of, common_prefix_length
from easydel_like.data.tokenizer import Tokenizer

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class Header(NamedTuple):
    """What a template writes between the text of one turn and that of an answer."""

    common: str  # the start of all the rest
    prompt: str | None  # what the generation prompt adds; None if the template has none
    openings: list[str]  # what an earlier answer adds, and what the last does


class Headers(NamedTuple):
    """The header of an answer, by the turn before it."""

    after_question: Header
    after_result: Header


class Closings(NamedTuple):
    """What belongs to an answer after its text, up to and with its terminator."""

    earlier: str
    last: str


class CallEnding(NamedTuple):
    """What a template writes between a call's last argument and the result."""

    closing: str  # belongs to the call
    following: str


class _Gaps(NamedTuple):
    """The template's own text after each turn of a plain chat."""

    after_question: str
    after_answer: str
    after_last_answer: str


class Template(Renderer):
    """A chat template, and where it begins and ends an answer.

    A terminator is a token that ends a turn, such as `<|im_end|>`.

    Attributes:
      skeleton: Gives the template's own text around the contents of a chat with certain roles.
    """

    def __init__(
        self, tokenizer: Tokenizer, eot_tokens: Sequence[str] = (), today: date | None = None
    ) -> None:
        super().__init__(tokenizer, eot_tokens, today)
        self.eos_token: str | None = tokenizer.eos_token
        self.skeleton = lru_cache(maxsize=256)(self._skeleton)
        self._cached_headers: Headers | None = None
        self._cached_variables: Variables = {}

    def headers(self, variables: Variables) -> Headers:
        """Returns the headers of answers, which variables such as `enable_thinking` may change."""
        variables = {name: value for name, value in variables.items() if name != "tools"}
        if self._cached_headers is None or self._cached_variables != variables:
            after_question = self._header([QUESTION], variables)
            after_result = after_question
            with contextlib.suppress(TemplateFault):  # the template takes no tools
                after_result = self._header([QUESTION, self._call, RESULT], variables)
            self._cached_headers = Headers(after_question, after_result)
            self._cached_variables = variables
        return self._cached_headers

    @cached_property
    def terminators(self) -> set[str]:
        """The tokens with which the template ends an answer."""
        if self._eot_tokens:
            return set(self._eot_tokens)
        after_question, after_answer, after_last = self._gaps
        shared = after_last[: common_prefix_length(after_answer, after_last)]
        if always := self._added_token.findall(shared):
            if self.eos_token and self.eos_token in always:
                return {self.eos_token}
            return {always[0]}
        found = set(self._added_token.findall(after_last)[:1])
        # Earlier answers may end differently. A token that also ends questions, and opens no
        # header, is a terminator.
        if earlier := self._added_token.match(after_answer.lstrip()):
            token = earlier[0]
            prompt = self._generation_prompt
            opens_header = not prompt or prompt.lstrip().startswith(token)
            if after_question.lstrip().startswith(token) and not opens_header:
                found.add(token)
        return found

    @cached_property
    def call_terminators(self) -> set[str]:
        """The token with which the template ends a call, if it ends answers with one too."""
        if not self.terminators or ANSWER_MARK not in self._try(self._call):
            return set()
        closing = self.call_ending.closing
        last_tokens = self._added_token.findall(closing)[-1:]
        return {token for token in last_tokens if closing.endswith(token)}

    @cached_property
    def reasoning_marks(self) -> Marks | None:
        """What parts reasoning from content in an answer, if the template has a place for it."""
        if self.reasoning_tags:
            return Marks(self.reasoning_tags.opening, self.reasoning_tags.closing)
        if not self.writes_reasoning:
            return None
        prompt = self._probe([QUESTION], prompt=True)
        reasoned = self._try(ANSWER | dict.fromkeys(REASONING_KEYS, RESULT_MARK))
        before, _, after = reasoned.partition(RESULT_MARK)
        closing, has_answer, _ = after.partition(ANSWER_MARK)
        # The prompt may end with the opening itself.
        opening = before.removeprefix(prompt).strip() or "".join(re.findall(TAG, prompt)[-1:])
        if not (has_answer and closing.strip() and opening and before.startswith(prompt)):
            return None
        direct = self._try(ANSWER).partition(ANSWER_MARK)[0].removeprefix(prompt)
        return Marks(before.removeprefix(prompt).rstrip() or opening, closing.strip(), direct)

    @cached_property
    def inner_tokens(self) -> set[str]:
        """The tokens that close reasoning, unless the last answer ends with nothing else.

        gpt-oss closes its reasoning with the token that ends an earlier answer.
        """
        marks = self.reasoning_marks
        inner = set(self._added_token.findall(marks.closing if marks else ""))
        endings = set(self._added_token.findall(self._gaps.after_last_answer))
        return inner if endings - inner else set()

    @cached_property
    def stops_between_calls(self) -> bool:
        """Whether the token that ends a lone call also stands after the first of two."""
        text = self._try(self._call | {"tool_calls": self._call["tool_calls"] * 2})
        between = "".join(text.split(ANSWER_MARK)[1:-1])
        return any(token in between for token in self.call_terminators - self.terminators)

    def terminator_pattern(self, of_calls: bool = False) -> re.Pattern[str]:
        """Returns a pattern of the tokens that end an answer or, with `of_calls`, a call too."""
        return self._call_terminator if of_calls else self._terminator

    @cached_property
    def answer_closings(self) -> Closings:
        _, after_answer, after_last = self._gaps
        return Closings(
            earlier=self._closing(after_last, after_answer),
            last=self._closing(after_last, after_last),
        )

    @cached_property
    def call_ending(self) -> CallEnding:
        if_last = self._try(self._call).rpartition(ANSWER_MARK)[2]
        with_result = self._try(self._call, RESULT, ANSWER | {"content": "."})
        gap = with_result.rpartition(ANSWER_MARK)[2].partition(RESULT_MARK)[0] or if_last
        closing = self._closing(if_last, gap)
        return CallEnding(closing, following=gap[len(closing) :])

    def _skeleton(self, roles: tuple[str, ...]) -> list[str]:
        messages = [{"role": role, "content": ANSWER_MARK} for role in roles]
        return self.render(messages, {}).split(ANSWER_MARK)

    def _header(self, before: list[Message], variables: Variables) -> Header:
        def written_after(*messages: Message, prompt: bool = False) -> str:
            text = self._probe([*before, *messages], prompt, variables)
            _, mark, after = text.partition(before[-1]["content"])
            if not mark:
                raise TemplateFault(f"the chat template leaves out {before[-1]['role']} turns")
            return after.partition(ANSWER_MARK)[0]

        earlier = written_after(ANSWER, QUESTION, ANSWER)
        last = written_after(ANSWER)
        prompt = written_after(prompt=True)
        usual = earlier[: common_prefix_length(earlier, last)]
        common = usual[: common_prefix_length(usual, prompt)]
        # With no generation prompt at all, a header is still not the model's to write.
        has_prompt = bool(self._generation_prompt) or not last[len(common) :].strip()
        if not has_prompt:
            common = usual
        common = re.sub(r"<[^<>\s]*$", "", common)  # not half of a tag
        return Header(
            common=common,
            prompt=prompt[len(common) :] if has_prompt else None,
            openings=[earlier[len(common) :], last[len(common) :]],
        )

    @cached_property
    def _generation_prompt(self) -> str:
        """What `add_generation_prompt` appends."""
        plain = self._probe([QUESTION])
        prompted = self._probe([QUESTION], prompt=True)
        return prompted[common_prefix_length(plain, prompted) :]

    @cached_property
    def _gaps(self) -> _Gaps:
        pieces = self._probe([QUESTION, ANSWER, QUESTION, ANSWER]).split(ANSWER_MARK)
        if len(pieces) != 3:
            raise TemplateFault(
                "the chat template does not write each answer once, so answers cannot be found"
            )
        before, between, after = pieces
        return _Gaps(
            after_question=before.rpartition(QUESTION_MARK)[2],
            after_answer=between.partition(QUESTION_MARK)[0],
            after_last_answer=after,
        )

    @cached_property
    def _terminator(self) -> re.Pattern[str]:
        return any_of(filter(None, {*self.terminators, self.eos_token}))

    @cached_property
    def _call_terminator(self) -> re.Pattern[str]:
        return any_of(filter(None, {*self.terminators, *self.call_terminators, self.eos_token}))

    def _closing(self, if_last: str, gap: str) -> str:
        """Returns the start of the `gap` after a turn that still belongs to that turn.

        `if_last` is what follows the same turn when it ends the chat.
        """
        shared = common_prefix_length(if_last, gap)
        if (found := self._terminator.search(gap)) and found.start() <= shared:
            return gap[: found.end()]
        for token in self._added_token.finditer(gap):
            if token.end() > shared:
                shared = min(shared, token.start())
                break
        return gap[:shared].rstrip() or gap[:shared]
