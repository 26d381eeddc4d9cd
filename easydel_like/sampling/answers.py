"""Decodes what a model wrote, and parts its reasoning from its content."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from easydel_like.data.chat.reasoning import Marks, Split
from easydel_like.data.chat.template import Template
from easydel_like.data.matching import any_of
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.sampling.scheduler import Completion

PROMPT_END_TOKENS = 32  # enough to hold a mark that opens the reasoning


class Answer(NamedTuple):
    """What a model wrote after a prompt.

    Attributes:
      text: The answer up to any stop text. Of special tokens it has only its reasoning's marks.
      ids: Its tokens, with the one that ended it.
      log_probs: Each one's log-probability at the temperature, or at 1 if it is greedy, before
        any filter or penalty.
      has_stopped: Whether it ended at a stop token or text, and not at the length limit.
      content: The text after the reasoning. It is empty if the reasoning never ended.
      reasoning: The text between the chat template's marks of reasoning, or else empty.
      messages: With tools that ran, all the model's turns and their results. `text`, `content`
        and `reasoning` are then the last turn's, and `ids` has the results' tokens too.
      sampled: With those, whether the model wrote each of `ids`. It is empty if it wrote all.

    Example:
      >>> answer = easydel_like.sample("model-out", ["Hello!"])[0]
      >>> answer.text, sum(answer.log_probs)
    """

    text: str
    ids: list[int]
    log_probs: list[float]
    has_stopped: bool
    content: str = ""
    reasoning: str = ""
    messages: Sequence[dict[str, Any]] = ()
    sampled: Sequence[bool] = ()


class AnswerDecoder:
    """Turns completions into answers. Without a tokenizer, their text is empty.

    Attributes:
      has_plain_marks: Whether reasoning is marked by text that decoding keeps, as Qwen3's is.
    """

    def __init__(self, tokenizer: Tokenizer | None, stop_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = set(stop_ids)
        self._marks: Marks | None = None
        if tokenizer is not None and tokenizer.chat_template:
            self._marks = Template(tokenizer).reasoning_marks
        added = [] if tokenizer is None else tokenizer.added_tokens_decoder.values()
        self._special = any_of(token.content for token in added if token.special)
        self.has_plain_marks = not (self._marks and self._special.search(self._marks.closing))

    def __call__(
        self, prompt: Sequence[int], completion: Completion, stops: Sequence[str] = ()
    ) -> Answer:
        """Decodes a prompt's completion, up to the first of `stops`."""
        ids = completion.ids
        written = ids[:-1] if ids[-1] in self._stop_ids else ids
        text = self._decoded(written)
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        opening, reasoning, closing, content = self._split(prompt, text, completion.has_stopped)
        text = opening + reasoning + closing + content
        content = content.lstrip() if closing else content
        return Answer(
            text, ids, completion.log_probs, completion.has_stopped, content, reasoning.strip()
        )

    def _decoded(self, ids: Sequence[int]) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(ids, skip_special_tokens=self._marks is None)

    def _split(self, prompt: Sequence[int], text: str, has_stopped: bool) -> Split:
        if self._marks is None:
            return Split("", "", "", text)
        prompt_end = self._decoded(prompt[-PROMPT_END_TOKENS:]).rstrip()
        # A model that stops without closing what its prompt opened has skipped the reasoning.
        is_open = prompt_end.endswith(self._marks.opening) and not has_stopped
        split = self._marks.split(text, is_open=is_open)
        return split._replace(
            reasoning=self._special.sub("", split.reasoning),
            answer=self._special.sub("", split.answer),
        )
