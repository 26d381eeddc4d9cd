"""The rollouts of one call to the sampler: their messages, and the tools that run between turns."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Any, NamedTuple

from easydel_core.lora import Tree
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.reporting.callback import Record
from easydel_like.runtime import hosts
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.sampler import Sampler
from easydel_like.sampling.scheduler import Completion, Ids
from easydel_like.sampling.tools.dialect import Dialect, Message
from easydel_like.sampling.tools.toolbox import Outcome, Toolbox

IDLE_SECONDS = 0.1  # between the hosts' exchanges, when no row has anything to decode
BUSY_SECONDS = 0.002  # so that a quick tool's row does not miss the next steps
METRICS = ("tools/call_frequency", "tools/failure_frequency", "tools/turns", "tools/seconds")


@dataclasses.dataclass
class Conversation:
    """One rollout so far."""

    prompt: Ids
    toolbox: Toolbox
    messages: list[Message] = dataclasses.field(default_factory=list)
    sampled: list[bool] = dataclasses.field(default_factory=list)  # for each token
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    rounds: int = 0

    @property
    def calls(self) -> list[Message]:
        """Those of its last message."""
        return [call["function"] for call in self.messages[-1].get("tool_calls", ())]

    @property
    def turns(self) -> list[Message]:
        return [message for message in self.messages if message["role"] == "assistant"]

    def answer(self, completion: Completion) -> Answer:
        last = self.turns[-1]
        reasoning = last.get("reasoning_content") or last.get("thinking") or ""
        return Answer(
            text=last["content"],
            ids=completion.ids,
            log_probs=completion.log_probs,
            has_stopped=completion.has_stopped and not self.calls,
            content=last["content"],
            reasoning=reasoning,
            messages=self.messages,
            sampled=self.sampled,
        )


class Conversed(NamedTuple):
    answers: list[Answer]
    metrics: Record


def converse(
    sampler: Sampler,
    params: Tree,
    seed: Sequence[int],
    dialect: Dialect,
    each: Sequence[Conversation],
    config: RunConfig,
) -> Conversed:
    """Plays each conversation to its end. Every host must call this together."""
    with closing(_Replier(sampler, dialect, each, config)) as replier:
        completions = sampler.complete(params, [own.prompt for own in each], seed, replier)
    outcomes = [outcome for own in each for outcome in own.outcomes]
    if late := [outcome.content for outcome in outcomes if outcome.has_timed_out]:
        log.warning("%d call(s) gave %s. To wait longer, raise tool_timeout.", len(late), late[0])
    values = (
        len(outcomes) / len(each),
        sum(outcome.has_failed for outcome in outcomes) / max(len(outcomes), 1),
        sum(len(own.turns) for own in each) / len(each),
        sum(outcome.seconds for outcome in outcomes) / len(each),
    )
    answers = [own.answer(completion) for own, completion in zip(each, completions, strict=True)]
    return Conversed(answers, dict(zip(METRICS, values, strict=True)))


class _Replier:
    """Runs the tools for the sampler. Every host reads every turn, and runs its own rollouts'."""

    def __init__(
        self,
        sampler: Sampler,
        dialect: Dialect,
        each: Sequence[Conversation],
        config: RunConfig,
    ) -> None:
        self._each = each
        self._dialect = dialect
        self._config = config
        self._budget = sampler.sampling.max_new_tokens
        self._own = hosts.own_share(len(each), sampler.size.samples)
        self._threads = ThreadPoolExecutor(config.max_concurrent_tool_calls)
        self._closed: Future[Any] = Future()
        self._running: dict[int, list[Future[Outcome]]] = {}

    def close(self) -> None:
        """Waits for no call, so that a signal ends the run at once."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._closed.set_result(None)

    def hears(self, sample: int, completion: Completion) -> bool:
        """Reads a turn, starts its calls, and returns whether a reply will come."""
        own = self._each[sample]
        before = [*own.prompt, *completion.ids[: len(own.sampled)]]
        turn = completion.ids[len(own.sampled) :]
        own.messages.append(self._dialect.message(before, turn, own.toolbox.schemas))
        own.sampled += [True] * len(turn)
        if not own.calls or own.rounds == self._config.max_tool_calling_iterations:
            return False
        own.rounds += 1
        if sample in self._own:
            started: list[Future[Outcome]] = []
            for call in own.calls:
                earlier = started[-1:] if own.toolbox.has_state else []
                started.append(self._threads.submit(self._call, own.toolbox, call, earlier))
            self._running[sample] = started
        return True

    def replies(self, is_idle: bool) -> dict[int, list[int]]:
        """Returns the tokens that follow each turn whose calls have all ended, on any host."""
        pending = [call for calls in self._running.values() for call in calls if not call.done()]
        if is_idle and not any(all(map(Future.done, x)) for x in self._running.values()):
            wait([*pending, self._closed], IDLE_SECONDS, FIRST_COMPLETED)
        wait(pending, BUSY_SECONDS)
        ended = [sample for sample, calls in self._running.items() if all(map(Future.done, calls))]
        own = [(sample, [call.result() for call in self._running.pop(sample)]) for sample in ended]
        return {
            sample: self._reply(self._each[sample], list(map(Outcome._make, outcomes)))
            for share in hosts.from_all_hosts(own)
            for sample, outcomes in share
        }

    def _call(self, toolbox: Toolbox, call: Message, earlier: list[Future[Outcome]]) -> Outcome:
        wait(earlier)
        return toolbox.call(
            call["name"], call["arguments"], self._config.tool_timeout, self._closed
        )

    def _reply(self, own: Conversation, outcomes: list[Outcome]) -> list[int]:
        """Returns nothing, and so ends the rollout, if the results do not fit its budget."""
        own.outcomes += outcomes
        results = [
            {"role": "tool", "name": call["name"], "content": outcome.content}
            for call, outcome in zip(own.calls, outcomes, strict=True)
        ]
        ids = self._dialect.reply(results)
        if len(own.sampled) + len(ids) > self._budget:
            return []
        own.messages += results
        own.sampled += [False] * len(ids)
        return ids
