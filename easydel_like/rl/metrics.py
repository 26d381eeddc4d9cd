"""What is logged about a round, under TRL's names, and the completions that the report shows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from easydel_like.objectives.advantages import deviation, mean
from easydel_like.reporting.callback import Record
from easydel_like.rl.reward_functions import Sample, Scores
from easydel_like.sampling.answers import Answer

LONGEST_SHOWN_TEXT = 2000  # characters


def length_metrics(lengths: np.ndarray, is_truncated: np.ndarray) -> Record:
    record = {"completions/clipped_ratio": float(is_truncated.mean())}
    for name, values in (("length", lengths), ("terminated_length", lengths[~is_truncated])):
        values = values if len(values) else np.zeros(1)
        record[f"completions/mean_{name}"] = float(values.mean())
        record[f"completions/min_{name}"] = float(values.min())
        record[f"completions/max_{name}"] = float(values.max())
    return record


def reward_metrics(
    names: Sequence[str], scores: Scores, totals: np.ndarray, deviations: np.ndarray
) -> Record:
    """Returns the rewards' statistics, but for those that too few rewards leave undefined."""
    record = {
        "reward": mean(totals).item(),
        "reward_std": deviation(totals).item(),
        "frac_reward_zero_std": float(np.isclose(deviations, 0).mean()),
    }
    for name, column in zip(names, scores.values.T, strict=True):
        record[f"rewards/{name}/mean"] = mean(column).item()
        record[f"rewards/{name}/std"] = deviation(column).item()
    return scores.metrics | {name: x for name, x in record.items() if not math.isnan(x)}


def metric_names(rewards: Sequence[str]) -> list[str]:
    """Returns the names that the two functions above give."""
    names = list(length_metrics(np.ones(1), np.zeros(1, bool)))
    if not rewards:
        return names
    scores = Scores(np.zeros((2, len(rewards))), {}, {})
    return [*reward_metrics(rewards, scores, np.zeros(2), np.zeros(1)), *names]


def shown_completions(
    samples: Sequence[Sample], totals: np.ndarray, extras: dict[str, list[Any]]
) -> dict[str, Any]:
    """Returns the first prompt with its best and its worst completion. `totals` are its rewards."""
    ranked = np.argsort(-totals)  # NaN comes last
    text = samples[0].row.last_words
    completions = [
        {
            "text": transcript(samples[number].answer),
            "reward": None if math.isnan(totals[number]) else float(totals[number]),
            "extras": {name: column[number] for name, column in extras.items()},
        }
        for number in dict.fromkeys([ranked[0], ranked[-1]])
    ]
    return {"prompt": text[-LONGEST_SHOWN_TEXT:], "completions": completions}


def transcript(answer: Answer) -> str:
    """Returns an answer's text, or with tools each of its turns, calls and results."""
    lines = []
    for message in answer.messages:
        speaker = message.get("name", message["role"])
        reasoning = message.get("reasoning_content") or message.get("thinking")
        lines += [f"[reasoning] {reasoning}"] if reasoning else []
        lines += [f"[{speaker}] {message['content']}"] if message["content"] else []
        calls = (call["function"] for call in message.get("tool_calls", ()))
        lines += [f"[call] {call['name']} {call['arguments']}" for call in calls]
    return "\n".join(line[:LONGEST_SHOWN_TEXT] for line in lines or [answer.text])
