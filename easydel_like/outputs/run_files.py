"""A run's own small files, and telling them from a user's files of the same names.

They are `run.json`, `samples.json`, `completions.json`, `answers.jsonl` and `metrics.jsonl`, a
sweep's `sweep.json`, and the TRL front end's `trainer_state.json` and `*_results.json`.
"""

import json
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.io import migrations
from easydel_like.io.durable import write_atomically
from easydel_like.io.ledger import Fingerprint, Ledger, files_in_the_way, is_plain_file, is_taken
from easydel_like.reporting.metrics_file import METRICS, stream_metrics
from easydel_like.reporting.runs import RUN_FILE

TRAINER_STATE = "trainer_state.json"


def is_ours(folder: epath.Path, name: str) -> bool:
    """Whether one of a run's small files is there, as a run left it."""
    path = folder / name
    if not is_plain_file(path):
        return False
    if name == METRICS:  # it grows, so no fingerprint would hold
        return (folder / RUN_FILE).exists() and _holds_our_metrics(folder)
    if versions := Ledger.read(folder).run.get(name):
        return any(version.matches(path) for version in versions)
    return migrations.is_unrecorded_run_file(path, lambda: is_ours(folder, RUN_FILE))


def is_in_the_way(folder: epath.Path, name: str) -> bool:
    return is_taken(folder / name) and not is_ours(folder, name)


def write(folder: epath.Path, name: str, content: bytes) -> None:
    """Writes any of the files but `metrics.jsonl`, in place of our earlier one."""
    if is_in_the_way(folder, name):
        raise files_in_the_way(folder, [name])
    path = folder / name
    ledger = Ledger.read(folder)
    earlier = [Fingerprint.of_file(path)] if path.exists() else []
    ledger.run[name] = [*earlier, Fingerprint.of(content)]
    ledger.write()
    write_atomically(path, content)


def as_trl_json(content: dict[str, Any]) -> bytes:
    """Lays out a file of the TRL front end. transformers' own sort their keys, and ours do not."""
    return json.dumps(content, indent=2, default=str).encode()


def _holds_our_metrics(folder: epath.Path) -> bool:
    records = stream_metrics(folder)
    try:
        first = next(records, None)
        for _ in records:  # a line that is no record raises
            pass
    except UserError:
        return False
    if first is None:  # at most a line that a kill cut short
        return b'{"step": '.startswith((folder / METRICS).read_bytes()[:9])
    is_evaluation = "epoch" in first and any(key.startswith("eval_") for key in first)
    return is_evaluation or "supervised_tokens" in first or "tokens_per_second" in first
