"""A user's environments, as TRL has them: an instance for each rollout, whose methods are tools."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from easydel_core.errors import UserError, some_of
from easydel_like.config import RunConfig
from easydel_like.config.online import Function
from easydel_like.data import PromptRow
from easydel_like.runtime import event_loop, hosts
from easydel_like.runtime.importing import import_function
from easydel_like.runtime.interruption import abandonable
from easydel_like.sampling.tools.toolbox import Toolbox

COLUMN = "environment"  # it chooses among several factories
NO_TOOLS = ("reset", "get_reward")


class Environment(NamedTuple):
    kind: str  # its factory's name, or empty if there is only one
    instance: Any
    toolbox: Toolbox


class Start(NamedTuple):
    """How a rollout starts."""

    row: PromptRow  # whose prompt has what `reset` returned
    toolbox: Toolbox
    environment: Environment | None = None  # only on the host that runs its tools


class Environments:
    """Makes instances as rounds need them, and uses them again.

    Attributes:
      samples: One instance of each kind.
    """

    def __init__(self, config: RunConfig) -> None:
        given = config.environment_factory
        assert given is not None
        self._tools = config.tools
        self._factories = {
            kind: import_function(x, "environment_factory") if isinstance(x, str) else x
            for kind, x in (given if isinstance(given, dict) else {"": given}).items()
        }
        self.samples = {kind: self._made(kind) for kind in self._factories}
        self._idle = defaultdict(list, {kind: [each] for kind, each in self.samples.items()})

    @property
    def rewards(self) -> list[Function]:
        """A reward function for each class that has `get_reward`."""
        classes = dict.fromkeys(type(each.instance) for each in self.samples.values())
        return [_reward_of(each) for each in classes if hasattr(each, "get_reward")]

    def check(self, row: PromptRow) -> None:
        """Refuses a row that names no environment, or whose columns its `reset` cannot take."""
        instance = self.samples[self._kind_of(row)].instance
        try:
            inspect.signature(instance.reset).bind(**self._columns(row))
        except TypeError as error:
            raise UserError(
                f"{type(instance).__name__}.reset cannot be called ({error}). It gets the keywords "
                f"{', '.join(self._columns(row))}. Add **kwargs for those that it does not need."
            ) from None

    def start(self, rows: Sequence[PromptRow], group_size: int) -> list[Start]:
        """Resets an environment for each rollout. Every host must call this together."""
        kinds = list(map(self._kind_of, rows))
        own: dict[int, Environment] = {}

        def reset_own() -> list[str]:
            for number in hosts.own_share(len(rows), group_size):
                idle = self._idle[kinds[number]]
                own[number] = idle.pop(0) if idle else self._made(kinds[number])
            return [self._reset(each.instance, rows[number]) for number, each in own.items()]

        shares = hosts.from_all_hosts(hosts.together(abandonable, reset_own))
        observations = [observation for share in shares for observation in share]
        return [
            Start(_with_text(row, text), own.get(n, self.samples[kind]).toolbox, own.get(n))
            for n, (row, kind, text) in enumerate(zip(rows, kinds, observations, strict=True))
        ]

    def give_back(self, environment: Environment) -> None:
        self._idle[environment.kind].append(environment)

    def _made(self, kind: str) -> Environment:
        try:
            instance = self._factories[kind]()
        except Exception as error:
            raise UserError(f"environment_factory raised {error!r:.300}. Mend it.") from error
        if not callable(getattr(instance, "reset", None)):
            raise UserError(f"The environment {type(instance).__name__} has no reset. Add one.")
        members = inspect.getmembers(type(instance), inspect.isfunction)
        names = [name for name, _ in members if name[0] != "_" and name not in NO_TOOLS]
        tools = [*self._tools, *(getattr(instance, name) for name in names)]
        return Environment(kind, instance, Toolbox.of(tools, has_state=True))

    def _kind_of(self, row: PromptRow) -> str:
        kind = "" if "" in self._factories else row.columns.get(COLUMN)
        if not isinstance(kind, str) or kind not in self._factories:
            raise UserError(
                f"{row.where}: its {COLUMN} is {kind!r}. Name one of environment_factory's: "
                f"{some_of(list(self._factories))}."
            )
        return kind

    def _columns(self, row: PromptRow) -> Mapping[str, Any]:
        columns = {**row.columns, "prompt": row.prompt}
        if "" not in self._factories:
            del columns[COLUMN]
        return columns

    def _reset(self, instance: Any, row: PromptRow) -> str:
        name = f"{type(instance).__name__}.reset"
        try:
            observation = instance.reset(**copy.deepcopy(self._columns(row)))
            if inspect.isawaitable(observation):
                observation = event_loop.started(observation).result()
        except Exception as error:
            raise UserError(f"{name} raised {error!r:.300} on {row.where}. Mend it.") from error
        if not isinstance(observation, str | None):
            raise UserError(f"{name} returned {observation!r:.60}. Return a text, or None.")
        return observation or ""


def _with_text(row: PromptRow, text: str) -> PromptRow:
    """Returns the row with a text at the end of its last message. The data's own is unchanged."""
    assert isinstance(row.prompt, list)
    *earlier, last = row.prompt
    return row._replace(prompt=[*earlier, last | {"content": last["content"] + text}])


def _reward_of(kind: Any) -> Callable[..., Any]:
    def reward(environments: list[Any], **_: Any) -> list[Any]:
        values = [each.get_reward() if each.__class__ is kind else None for each in environments]
        running = [event_loop.started(x) if inspect.isawaitable(x) else None for x in values]
        return [x.result() if x else value for x, value in zip(running, values, strict=True)]

    reward.__name__ = kind.__name__
    return reward
