"""Calls reward functions as TRL does, and says which function failed on which sample."""

import asyncio
import copy
import dataclasses
import inspect
import math
import statistics
import traceback
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config.online import Function, function_name
from easydel_like.data import PromptRow
from easydel_like.data.reading.row import folded
from easydel_like.data.terminal import printable
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import EVALUATION, TRAINER_METRICS, is_per_tensor
from easydel_like.runtime import event_loop, hosts
from easydel_like.runtime.importing import import_function
from easydel_like.runtime.interruption import abandonable
from easydel_like.sampling.answers import Answer

OWN_KEYWORDS = ("prompt", "completion", "prompts", "completions", "completion_ids")


class RewardFailed(UserError):
    """A reward function raised an error, or returned something other than rewards."""


class Sample(NamedTuple):
    """A prompt's row, and one answer to it."""

    row: PromptRow
    answer: Answer
    prompt_ids: Sequence[int] = ()
    environment: Any = None  # on the host that scores it

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        answer = self.answer
        if answer.messages:
            return list(answer.messages)
        reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        message = {"role": "assistant", "content": answer.content} | reasoning
        return [message] if self.row.is_chat else answer.text

    def __str__(self) -> str:
        return printable(f"the completion {self.answer.text!r:.200} of {self.row.where}")


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """How far the run has come, as a function's `trainer_state`."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class Scores(NamedTuple):
    values: np.ndarray  # [samples, functions], NaN where a function gave None
    metrics: Record  # what the functions passed to `log_metric`
    extras: dict[str, list[Any]]  # and to `log_extra`, with a value for each sample


def unique_names(functions: Sequence[Function]) -> list[str]:
    """Returns each function's or model's name in the metrics."""
    seen: Counter[str] = Counter()
    names = []
    for function in functions:
        name = function_name(function).rstrip("/")
        name = name.rpartition("/" if "/" in name else ".")[2]
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return names


class RewardFunctions:
    """A user's functions, by their names. `key` is the setting that lists them."""

    def __init__(
        self, functions: dict[str, Function], key: str, has_environments: bool = False
    ) -> None:
        self._has_environments = has_environments
        self._functions = {
            name: import_function(function, key) if isinstance(function, str) else function
            for name, function in functions.items()
        }

    def check_columns(self, names: Sequence[str]) -> None:
        """Refuses a function that cannot take these columns, before anything is sampled."""
        for name, function in self._functions.items():
            columns = _spelt_for(function, {x: None for x in names if x not in OWN_KEYWORDS})
            given = [*columns, *_Call([], TrainerState()).keywords(function)]
            given += ["environments"] * self._has_environments
            try:
                inspect.signature(function).bind(**dict.fromkeys(given))
            except ValueError:  # it has no signature
                continue
            except TypeError as error:
                raise UserError(
                    f"The function {name} cannot be called ({error}). It gets the keywords "
                    f"{', '.join(given)}. Take those that it needs, and add **kwargs for the rest."
                ) from None

    def __call__(
        self, samples: Sequence[Sample], state: TrainerState, group_size: int = 1
    ) -> Scores:
        """Scores the samples. Each host takes its share of the groups, and gets all the scores."""
        share = hosts.own_share(len(samples), group_size)
        own = _Call(samples[share.start : share.stop], state, samples)
        try:
            values = hosts.together(abandonable, partial(self._score, own))
        except UserError as error:
            raise RewardFailed(str(error)) from error.__cause__
        shares = hosts.from_all_hosts([share.start, values, own.metrics, own.extras])

        logged: dict[str, list[float]] = defaultdict(list)
        extras: dict[str, list[Any]] = defaultdict(lambda: [None] * len(samples))
        for start, _, metrics, columns in shares:
            for name, values_logged in metrics.items():
                logged[name] += values_logged
            for name, column in columns.items():
                extras[name][start : start + len(column)] = column
        table = np.array([row for _, values, _, _ in shares for row in values], float)
        means = {name: statistics.fmean(each) for name, each in logged.items()}
        return Scores(table.reshape(len(samples), len(self._functions)), means, dict(extras))

    def _score(self, call: "_Call") -> list[list[float]]:
        """Calls the plain functions in turn, and then awaits the others together."""
        if not call.samples:
            return []
        results = {name: call.result_of(function) for name, function in self._functions.items()}
        waiting = {name: result for name, result in results.items() if inspect.isawaitable(result)}
        if waiting:
            results |= zip(waiting, self._awaited(list(waiting.values())), strict=True)
        columns = [self._checked(name, result, call) for name, result in results.items()]
        return [[column[number] for column in columns] for number in range(len(call.samples))]

    def _awaited(self, awaitables: list[Awaitable[object]]) -> list[object]:
        async def gathered() -> list[object]:
            return await asyncio.gather(*awaitables, return_exceptions=True)

        return event_loop.started(gathered()).result()

    def _checked(self, name: str, result: Any, call: "_Call") -> list[float]:
        if isinstance(result, Exception):
            place = traceback.extract_tb(result.__traceback__)[-1]
            raise UserError(
                f"The function {name} raised {result!r:.300} at {place.filename}:{place.lineno}, "
                f"on {self._culprit(name, result, call)}. Mend it, or return None there."
            ) from result
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(call.samples):
            raise UserError(
                f"The function {name} returned {result!r:.80} for {len(call.samples)} completions. "
                "Return a list with a number or None for each."
            )
        rewards = list(map(_as_reward, result))
        for sample, given, reward in zip(call.samples, result, rewards, strict=True):
            if math.isinf(reward):
                raise UserError(
                    f"The function {name} returned {given!r:.60} for {sample}. Return a finite "
                    "number, or None."
                )
        return rewards

    def _culprit(self, name: str, error: Exception, call: "_Call") -> str:
        """Finds a sample that fails alone as they all did together."""
        for sample in call.samples:
            result = _Call([sample], call.state, call.whole_round).result_of(self._functions[name])
            if inspect.isawaitable(result):
                (result,) = self._awaited([result])
            if repr(result) == repr(error):
                return str(sample)
        return f"{len(call.samples)} samples, none of which fails alone; one is {call.samples[0]}"


def _as_reward(value: Any) -> float:
    """Returns a reward as a float: NaN for None, and infinity for what is no number."""
    try:
        return math.inf if isinstance(value, str) else float(math.nan if value is None else value)
    except (TypeError, ValueError, OverflowError):
        return math.inf


def _column_names(rows: Sequence[PromptRow]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row.columns)
    return [name for name in names if name not in OWN_KEYWORDS]


def _spelt_for(function: Callable[..., Any], columns: dict[str, Any]) -> dict[str, Any]:
    """Returns the columns under the names that a function knows them by, whatever their case."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # it has no signature
        return columns
    own = {folded(name): name for name in parameters if name not in OWN_KEYWORDS}
    spelt = {}
    for name, values in columns.items():
        parameter = own.get(folded(name), name)
        spelt[name if name in parameters or parameter in columns else parameter] = values
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return {folded(name): values for name, values in spelt.items()} | spelt
    return spelt


@dataclasses.dataclass
class _Call:
    """The arguments of the functions for some samples, and what they log."""

    samples: Sequence[Sample]
    state: TrainerState
    whole_round: Sequence[Sample] = ()
    metrics: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def result_of(self, function: Callable[..., Any]) -> object:
        """Returns what a function returns, or else the error that it raises."""
        try:
            return function(**self.keywords(function))
        except Exception as error:
            return error

    def keywords(self, function: Callable[..., Any]) -> dict[str, Any]:
        rows = [sample.row for sample in self.samples]
        names = _column_names([sample.row for sample in self.whole_round])
        data = _spelt_for(function, {name: [x.columns.get(name) for x in rows] for name in names})
        data |= {
            "prompts": [row.prompt for row in rows],
            "completions": [sample.completion for sample in self.samples],
            "completion_ids": [sample.answer.ids for sample in self.samples],
        }
        hooks = {"log_metric": self._log_metric, "log_extra": self._log_extra}
        # They are copies, since a function may change what it is given.
        copies = {name: [copy.deepcopy(value) for value in data[name]] for name in data}
        if any(sample.environment is not None for sample in self.samples):
            copies["environments"] = [sample.environment for sample in self.samples]
        return copies | hooks | {"trainer_state": self.state}

    def _log_metric(self, name: str, value: float) -> None:
        if name in {"loss", *TRAINER_METRICS} or is_per_tensor(name) or name.startswith(EVALUATION):
            raise ValueError(f"log_metric cannot take the name {name!r}, which the trainer has")
        self.metrics.setdefault(name, []).append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != len(self.samples):
            raise ValueError("log_extra needs a value for each completion")
        self.extras[column] = [f"{value!s:.200}" for value in values]
