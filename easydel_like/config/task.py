"""One entry of `eval_tasks`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from easydel_like.config.online import Function
from easydel_like.config.section import Section, Tokens

CHOICE_METRICS = ("acc", "len_norm")
ANSWER_KEYS = ("max_new_tokens", "stop", "chat")


class TaskSpec(Section):
    """One entry of `eval_tasks`."""

    path: str
    """A file, a folder or a hub id, as in `datasets`."""
    label: str | None = None
    """The task's name in the metrics. Unset, the subset's or the file's."""
    name: str | None = None
    """A hub data set's subset."""
    split: str | None = None
    """The split to read."""
    metric: Literal["acc", "len_norm", "exact_match", "last_match", "function"] = "acc"
    """`acc` and `len_norm` score choices; `len_norm` divides a choice's log-probability by its
    characters. With the others the model writes an answer. `pattern` or `function` implies its
    metric."""
    field_context: str | None = "context"
    """The column with the question, or with a list of one context per choice. For written answers,
    unset, it is `prompt`, `messages` or `question`."""
    field_choices: str = "choices"
    """The column with the list of choices."""
    field_answer: str = "answer"
    """The column with the right choice's index, or with the right answer."""
    pattern: str | None = None
    """The regular expression of `last_match`. Its first group is compared, if it has one. Unset, a
    number."""
    function: Function | None = None
    """What scores the written answers, named and called as one of `reward_funcs` is."""
    max_new_tokens: Tokens = 256
    """The most tokens in a written answer."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that end a written answer."""
    chat: bool | None = None
    """Whether a question is a user's turn. Unset, it is unless training uses plain text."""

    @property
    def is_multiple_choice(self) -> bool:
        return self.metric in CHOICE_METRICS

    @model_validator(mode="before")
    @classmethod
    def _imply_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, dict):
            return keys
        for key, metric in (("function", "function"), ("pattern", "last_match")):
            if keys.get(key) is not None:
                keys = {"metric": metric} | keys
        if keys.get("field_context") is None:  # a stored task must say that it names no column
            has_choices = keys.get("metric", "acc") in CHOICE_METRICS
            keys = keys | {"field_context": "context" if has_choices else None}
        return keys

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.function is None) == (self.metric == "function"):
            raise ValueError("metric: function and function go together. Set both, or neither")
        if self.pattern is not None and self.metric != "last_match":
            raise ValueError(f"pattern is for last_match, and metric is {self.metric}. Keep one")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise ValueError(f"pattern is no regular expression ({error})") from None
        for key in ANSWER_KEYS:
            if self.is_multiple_choice and getattr(self, key) != TaskSpec.model_fields[key].default:
                raise ValueError(f"{key} is for written answers. Set metric: exact_match, say")
        return self
