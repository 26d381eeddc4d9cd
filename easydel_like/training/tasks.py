"""Multiple-choice tasks, scored as OLMo does: by each choice's log-probability, with no generation."""

import dataclasses
from pathlib import PurePath
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, TaskSpec
from easydel_like.data import Examples, Row, read_rows


@dataclasses.dataclass(frozen=True)
class Task:
    metric_name: str
    examples: Examples  # one for each choice of each question
    divisors: np.ndarray  # of each example's log-probability
    choice_counts: list[int]
    answers: list[int]

    def score(self, log_probabilities: np.ndarray) -> float:
        questions = np.split(log_probabilities / self.divisors, np.cumsum(self.choice_counts)[:-1])
        return float(
            np.mean([scores.argmax() == answer for scores, answer in zip(questions, self.answers, strict=True)])
        )


def load_task(spec: TaskSpec, tokenizer: Any, sequence_len: int) -> Task:
    if tokenizer is None:
        raise UserError("eval_tasks needs a tokenizer, and the model has none. Set tokenizer_config.")
    examples, divisors, counts, answers = [], [], [], []
    for row in read_rows(
        DatasetSpec(**spec.model_dump(include={"path", "name", "split"}, exclude_none=True)), evaluation=True
    ):
        contexts, choices, answer = _question(row, spec)
        for context, choice in zip(contexts, choices, strict=True):
            choice = " " + choice.removeprefix(" ")
            before, after = (tokenizer.encode(text, add_special_tokens=False) for text in (context, choice))
            if not before or len(after) >= sequence_len:
                raise UserError(f"{row.where}: the context is empty, or a choice does not fit in sequence_len.")
            flags = [False] * len(before) + [True] * len(after)
            examples.append(((before + after)[-sequence_len:], flags[-sequence_len:]))
            divisors.append(max(len(choice) - 1, 1) if spec.metric == "len_norm" else 1)
        counts.append(len(choices))
        answers.append(answer)
    if not answers:
        raise UserError(f"The task {spec.path} has no rows. Check the file, and split.")
    label = spec.label or spec.name or PurePath(spec.path).name.partition(".")[0]
    return Task(f"eval_{label}_{spec.metric}", Examples.from_lists(examples), np.array(divisors), counts, answers)


def _question(row: Row, spec: TaskSpec) -> tuple[list[str], list[str], int]:
    """The contexts, or the choices, may be one text that serves for all."""
    for key in ("field_context", "field_choices", "field_answer"):
        if row.fields.get(getattr(spec, key)) is None:
            raise UserError(f"{row.where} has no {getattr(spec, key)!r}. Set {key} to one of {list(row.fields)}.")
    context, choices, answer = (row.fields[key] for key in (spec.field_context, spec.field_choices, spec.field_answer))
    labels: list[Any] = list("ABCDEFGHIJ")
    if isinstance(choices, dict) and "text" in choices:  # as in ARC and OpenBookQA
        choices, labels = choices["text"], choices.get("label", labels)
    count = max((len(texts) for texts in (context, choices) if isinstance(texts, list)), default=0)
    contexts, choices = (texts if isinstance(texts, list) else [texts] * count for texts in (context, choices))
    if count < 2 or len(contexts) != len(choices) or not all(isinstance(text, str) for text in contexts + choices):
        raise UserError(f"{row.where}: expected a context and a list of at least two choices, all text.")
    index = labels.index(answer) if answer in labels else int(answer) if str(answer).isdecimal() else -1
    if not 0 <= index < count:
        raise UserError(f"{row.where}: the answer is {answer!r}, and should be an index from 0 to {count - 1}.")
    return contexts, choices, index
