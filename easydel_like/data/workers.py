"""Processes that tokenise rows.

`multiprocessing` would either fork a process that holds JAX's threads, or run the user's script
again in each worker.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data.entry import Entry
from easydel_like.data.groups import RowReader
from easydel_like.data.reading.row import Row
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.data.tokenizing import Outcome, Tokenizing

# A worker must leave the TPU to its parent, and has one core.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "TOKENIZERS_PARALLELISM": "false", "USE_TORCH": "0"}


class Recipe(NamedTuple):
    """All that tokenising an entry takes, which holds no code of the user's."""

    spec: DatasetSpec
    config: RunConfig
    tokenizer: Tokenizer | None
    reader: RowReader | None
    vocab_size: int

    @property
    def can_be_sent(self) -> bool:
        """Whether another process can import the tokenizer's class."""
        return type(self.tokenizer).__module__.partition(".")[0] in ("transformers", "builtins")

    def tokenizing_after(self, first: Row) -> Tokenizing:
        """Returns a pass that has seen the entry's first row, and reads the others alike."""
        entry = Entry(self.spec, self.config, self.tokenizer)
        tokenizing = Tokenizing(entry, self.reader, self.vocab_size)
        tokenizing.outcome_of([first])
        return tokenizing


class Workers:
    """Up to `count` processes, each of which starts when it is first needed."""

    def __init__(self, recipe: Recipe, first: Row, count: int) -> None:
        # The user's data and reward functions play no part, and may not be picklable.
        unused: dict[str, Any] = {"datasets": [], "test_datasets": [], "eval_tasks": []}
        for key in ("reward_funcs", "tools"):
            unused[key] = list(map(str, getattr(recipe.config, key)))
        for key in ("environment_factory", "rollout_func"):
            unused[key] = getattr(recipe.config, key) and key
        spec = recipe.spec.model_copy(update={"data": None})
        config = recipe.config.model_copy(update=unused)
        self._opening = recipe._replace(spec=spec, config=config), first
        self._threads = ThreadPoolExecutor(count)
        self._processes: dict[int, Any] = {}  # by the thread that talks to each

    def submit(self, task: list[Row]) -> Future[Outcome]:
        return self._threads.submit(self._ask, task)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.kill()
            process.communicate()

    def _ask(self, task: list[Row]) -> Outcome:
        messages: list[object] = [task]
        if threading.get_ident() not in self._processes:
            self._processes[threading.get_ident()] = _started()
            messages.insert(0, self._opening)
        process = self._processes[threading.get_ident()]
        try:
            for message in messages:
                pickle.dump(message, process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            raise OSError(
                f"A process that tokenises rows ended with status {process.wait()}. If the host "
                "ran out of memory, give the run fewer cores with `taskset`."
            ) from None
        if isinstance(answer, UserError):
            raise answer
        return answer


def _started() -> subprocess.Popen[bytes]:
    variables = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=variables,
        start_new_session=True,  # Ctrl-C is for the parent, whose end closes the pipe
    )


def serve() -> None:
    """Answers the tasks on standard input until it ends. It is a worker's whole life."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not spoil the answers
    log.setLevel(logging.ERROR)  # the parent has said it of the first rows
    recipe, first = pickle.load(sys.stdin.buffer)
    tokenizing = recipe.tokenizing_after(first)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        answer: Outcome | UserError
        try:
            answer = tokenizing.outcome_of(pickle.load(sys.stdin.buffer))
        except UserError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()
