"""A run's own small files, and telling them from a user's files of the same names.

They are `run.json`, `samples.json`, `completions.json` and `metrics.jsonl`, and the TRL front end's
`trainer_state.json` and `*_results.json`.
"""

import json
import re
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.io.durable import as_json, json_object, write_atomically
from easydel_like.io.ledger import Fingerprint, Ledger, files_in_the_way, is_plain_file, is_taken
from easydel_like.reporting.metrics_file import METRICS, stream_metrics
from easydel_like.reporting.runs import RUN_FILE, SAMPLES

TRAINER_STATE = "trainer_state.json"
RESULTS_SUFFIX = "_results.json"
# The keys that release 0.1.0 wrote, in their order. A script may have added more to its results.
STATE_KEYS = (
    "epoch global_step max_steps num_train_epochs logging_steps num_input_tokens_seen total_flos "
    "log_history best_metric best_global_step best_model_checkpoint is_local_process_zero "
    "is_world_process_zero"
)
TRAIN_RESULT_KEYS = (
    "train_runtime train_samples_per_second train_steps_per_second total_flos train_loss epoch"
)
EVAL_RESULT_KEYS = re.compile(
    r"(\S+)_num_tokens \1_runtime \1_samples_per_second \1_steps_per_second epoch"
)


def is_ours(folder: epath.Path, name: str) -> bool:
    """Whether one of a run's small files is there, as a run left it."""
    path = folder / name
    if not is_plain_file(path):
        return False
    if name == METRICS:  # it grows, so no fingerprint would hold
        return (folder / RUN_FILE).exists() and _holds_our_metrics(folder)
    if versions := Ledger.read(folder).run.get(name):
        return any(version.matches(path) for version in versions)
    return _has_our_form(path)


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


def _has_our_form(path: epath.Path) -> bool:
    """Whether a file has the keys and the layout of release 0.1.0, which kept no ledger."""
    if path.name == TRAINER_STATE or path.name.endswith(RESULTS_SUFFIX):
        return _has_our_trl_form(path)
    content = json_object(path)
    if as_json(content) != path.read_bytes():
        return False
    if path.name != SAMPLES:
        return content.keys() == {"format_version", "library_version", "header", "config"}
    samples = content.get("samples")
    if len(content) != 1 or not isinstance(samples, list):
        return False
    forms = ({"prompt", "before"}, {"prompt", "after"}, {"prompt", "before", "after"})
    return all(isinstance(sample, dict) and sample.keys() in forms for sample in samples)


def _has_our_trl_form(path: epath.Path) -> bool:
    content = json_object(path)
    if as_trl_json(content) != path.read_bytes():
        return False
    keys = " ".join(content)
    if path.name == TRAINER_STATE:
        return keys == STATE_KEYS
    if keys.startswith(TRAIN_RESULT_KEYS):  # transformers' too, so a run of ours must be beside it
        return is_ours(path.parent, RUN_FILE)
    return EVAL_RESULT_KEYS.search(keys) is not None
