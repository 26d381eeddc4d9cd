"""A user's functions as tools: their schemas, and calls that cannot fail or hang the run."""

import copy
import inspect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple, Self

from easydel_core.errors import UserError
from easydel_like.config.online import Function, function_name
from easydel_like.runtime import event_loop
from easydel_like.runtime.environment import importing_transformers
from easydel_like.runtime.importing import import_function
from easydel_like.sampling.tools.dialect import Schema


class Outcome(NamedTuple):
    """What came of a call."""

    content: str  # for the model to read
    has_failed: bool = False
    has_timed_out: bool = False
    seconds: float = 0.0


class Toolbox(NamedTuple):
    """What a rollout may call. With `has_state`, its calls run one after another."""

    functions: Mapping[str, Callable[..., Any]]
    schemas: Sequence[Schema]
    has_state: bool = False

    @classmethod
    def of(cls, tools: Sequence[Function], has_state: bool = False) -> Self:
        functions: dict[str, Callable[..., Any]] = {}
        schemas = []
        for tool in tools:
            function = import_function(tool, "tools") if isinstance(tool, str) else tool
            schemas.append(_schema_of(function))
            if (name := schemas[-1]["function"]["name"]) in functions:
                raise UserError(f"Two tools are called {name}. Rename one.")
            functions[name] = function
        return cls(functions, schemas, has_state)

    def call(
        self, name: str, arguments: dict[str, Any], seconds: float, given_up: Future[Any]
    ) -> Outcome:
        """Calls a tool, and waits for so long, or until `given_up`. The errors' texts are TRL's."""
        if name not in self.functions:
            return Outcome(str({"error": f"Tool {name} not found."}), has_failed=True)
        started = time.monotonic()
        result: Future[str] = Future()
        work = (self.functions[name], copy.deepcopy(arguments), seconds, result)
        # A thread cannot be stopped, so one that hangs must not keep the process alive.
        threading.Thread(target=_run, args=work, daemon=True).start()
        is_late = result not in wait([result, given_up], seconds, FIRST_COMPLETED).done
        spent = time.monotonic() - started
        error = f"Tool {name} timed out after {seconds:g} s." if is_late else result.exception()
        if error is None:
            return Outcome(result.result(), seconds=spent)
        return Outcome(str({"error": str(error)}), True, is_late, spent)


def _schema_of(function: object) -> Schema:
    if not callable(function):
        raise UserError(f"tools has {function!r:.60} beside functions. Give only functions.")
    with importing_transformers():
        from transformers.utils import get_json_schema
    try:
        return get_json_schema(function)
    except Exception as error:  # it has two kinds of its own, and hints may raise anything
        raise UserError(
            f"The tool {function_name(function)} has no schema: {error} Give it a docstring, and "
            "each argument a type hint and a line under `Args:`."
        ) from None


def _run(
    function: Callable[..., Any], arguments: dict[str, Any], seconds: float, result: Future[str]
) -> None:
    try:
        value = function(**arguments)
        if inspect.isawaitable(value):
            running = event_loop.started(value)
            if not wait([running], seconds).done:
                running.cancel()
                return
            value = running.result()
        result.set_result(_as_text(value))
    except BaseException as error:  # even `sys.exit()` in a tool is the model's to hear of
        result.set_exception(error)


def _as_text(value: object) -> str:
    """A list of text parts is joined. All else has Python's spelling, as in TRL."""
    parts = value if isinstance(value, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        value = "".join(part["text"] for part in parts)
    return str(value).encode(errors="replace").decode()  # no tokenizer takes a lone surrogate
