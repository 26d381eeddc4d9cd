"""Multiple-choice tasks, scored as OLMo does: by each choice's log-probability."""

import dataclasses
import string
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, TaskSpec
from easydel_like.data import Examples, Row, read_rows
from easydel_like.data.images.looking import has_images
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.evaluation.outcome import Evaluation, ScoredAnswer

LETTERS = list(string.ascii_uppercase[:10])


@dataclasses.dataclass(frozen=True)
class Task:
    """A task's questions, tokenised."""

    metric_name: str
    examples: Examples  # one for each choice of each question
    divisors: np.ndarray  # of each example's log-probability
    questions: list["_Question"]

    @property
    def facts(self) -> str:
        """What its score depends on, beside the weights."""
        return f"{self.examples.fingerprint} {[question.answer for question in self.questions]}"

    def score(self, log_probs: np.ndarray) -> Evaluation:
        """Takes each question's likeliest choice for its answer."""
        ends = np.cumsum([len(question.choices) for question in self.questions])
        pairs = zip(self.questions, np.split(log_probs / self.divisors, ends[:-1]), strict=True)
        answers = [question.scored(int(scores.argmax())) for question, scores in pairs]
        return Evaluation.of_task(self.metric_name, answers)


class _Question(NamedTuple):
    contexts: list[str]  # one for each choice
    choices: list[str]
    answer: int

    def scored(self, chosen: int) -> ScoredAnswer:
        prompt, options = self.contexts[0], self.choices
        if len(set(self.contexts)) > 1:  # so the choice is among these
            prompt = ""
            options = list(map("{} {}".format, self.contexts, self.choices))
        is_right = chosen == self.answer
        return ScoredAnswer(prompt, options[chosen], options[self.answer], float(is_right))


def label_of(spec: TaskSpec) -> str:
    return spec.label or spec.name or PurePath(spec.path).name.partition(".")[0]


def source_of(spec: TaskSpec) -> DatasetSpec:
    return DatasetSpec(**spec.model_dump(include={"path", "name", "split"}, exclude_none=True))


def load_task(spec: TaskSpec, tokenizer: Tokenizer | None, sequence_len: int) -> Task:
    if tokenizer is None:
        raise UserError(
            "eval_tasks needs a tokenizer, and the model has none. Set tokenizer_config."
        )
    questions = []
    examples = []
    divisors = []
    for row in read_rows(source_of(spec), evaluation=True):
        if has_images(row):
            raise row.error("it has an image, but choices are text. Set metric: exact_match.")
        question = _question(row, spec)
        questions.append(question)
        for context, choice in zip(question.contexts, question.choices, strict=True):
            choice = choice.removeprefix(" ")
            context_ids = tokenizer.encode(context, add_special_tokens=False)
            choice_ids = tokenizer.encode(" " + choice, add_special_tokens=False)
            if not context_ids or len(choice_ids) >= sequence_len:
                raise row.error("the context is empty, or a choice does not fit in sequence_len.")
            ids = np.array(context_ids + choice_ids)
            is_scored = np.arange(len(ids)) >= len(context_ids)
            examples.append((ids[-sequence_len:], is_scored[-sequence_len:]))
            divisors.append(max(len(choice), 1) if spec.metric == "len_norm" else 1)
    if not questions:
        raise UserError(f"The task {spec.path} has no rows. Check the file, and split.")
    return Task(
        metric_name=f"eval_{label_of(spec)}_{spec.metric}",
        examples=Examples.from_lists(examples),
        divisors=np.array(divisors),
        questions=questions,
    )


def _question(row: Row, spec: TaskSpec) -> _Question:
    """Reads a row. Its context, or its choice, may be one text that serves for all."""
    for key in ("field_context", "field_choices", "field_answer"):
        column = getattr(spec, key)
        if row.fields.get(column) is None:
            raise UserError(
                f"{row.where} has no {column!r}. Set {key} to one of {list(row.fields)}."
            )
    contexts = row.fields[str(spec.field_context)]
    choices = row.fields[spec.field_choices]
    labels = LETTERS
    if isinstance(choices, dict) and "text" in choices:  # as in ARC and OpenBookQA
        labels = choices.get("label", LETTERS)
        choices = choices["text"]

    count = max((len(each) for each in (contexts, choices) if isinstance(each, list)), default=0)
    if not isinstance(contexts, list):
        contexts = [contexts] * count
    if not isinstance(choices, list):
        choices = [choices] * count
    is_text = all(isinstance(text, str) for text in contexts + choices)
    if count < 2 or len(contexts) != len(choices) or not is_text:
        raise row.error("expected a context and a list of at least two choices, all text.")

    answer = row.fields[spec.field_answer]
    if answer in labels:
        index = labels.index(answer)
    else:
        index = int(answer) if str(answer).isdecimal() else -1
    if not 0 <= index < count:
        raise row.error(f"the answer is {answer!r}, and should be an index from 0 to {count - 1}.")
    return _Question(contexts, choices, index)
