"""All that is known of how earlier releases stored their runs, and today's reading of it.

The names of files and keys are spelt out here, since they are history and must not follow a rename.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils import epath

from easydel_like.io.durable import as_json, json_object
from easydel_like.io.ledger import is_plain_file
from easydel_like.io.paths import entries, is_remote

Fields = Mapping[str, Any]
FIRST_RELEASE = "0.1.0"
METADATA = "easydel_like.json"
CONFIGS = ("config.json", "adapter_config.json", METADATA)
GEMMA3_ROWS = 262208  # its config.json may leave vocab_size out
# The whole of a model card of release 0.1.0.
FIRST_CARD = re.compile(
    r"---\n((base_model|library_name|pipeline_tag): .*\n)+tags:\n- easydel-like\n- sft\n(- lora\n)?"
    r"---\n\nA .*, trained with easydel-like 0\.1\.0\.\n\n"
    r"((The adapter was trained with its update masked|It adds tokens:) .*\n\n)*"
    r"```python\nfrom \w+ import \w+\n\nmodel = \w+\.from_pretrained\(\"path/to/this/folder\"\)\n"
    r"```\n(\n(\|.*\|\n)+)?"
)
# How long before and after the metadata file an export's other small files may have been written.
SECONDS_BEFORE = 60
SECONDS_AFTER = 2
SECONDS_AFTER_IN_A_BUCKET = 60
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
FIRST_REPORT_ENDING = re.compile(rb"<small>easydel-like 0\.1\.0</small></footer>(\s*</\w+>)*\s*\Z")


# Configurations and manifests.


def current_config(stored: Fields) -> dict[str, Any]:
    """Returns a stored run's keys, with the earlier meaning of any that its release lacked."""
    return {"data_version": 1, **stored} if stored else {}


def current_manifest(stored: Fields) -> dict[str, Any]:
    """Returns a checkpoint's manifest, with the keys that its release did not write."""
    config = current_config(stored["config"])
    base = stored["base_config"]
    has_grown = stored["vocab_size"] > base.get("text_config", base).get("vocab_size", GEMMA3_ROWS)
    carries_tables = has_grown and "model/embed_tokens/embedding" in stored["base_checksums"]
    added: dict[str, Any] = {
        "objective": "sft",
        "other_checksums": {},
        "export_needs_base": False,
        "base_differs_from_files": False,
        "carried_from": config["lora_model_dir"] if carries_tables else None,
    }
    return {**added, **stored, "config": config}


def keeps_order(manifest: Fields) -> bool:
    """Whether a manifest has each mapping in the user's order. Up to 0.2.0 they were sorted."""
    return manifest["library_version"] not in (FIRST_RELEASE, "0.2.0")


def fixes_its_tokens(manifest: Fields) -> bool:
    """Whether the same data must give the same tokens. Those of 0.1.0 have been corrected since."""
    return manifest["library_version"] != FIRST_RELEASE


def has_same_evaluation(then: Fields, now: Fields) -> bool:
    """Whether two manifests' evaluations compare. 0.1.0 recorded only their settings."""
    if "evaluation_fingerprint" in then:
        return then["evaluation_fingerprint"] == now["evaluation_fingerprint"]
    keys = ("test_datasets", "eval_tasks", "max_eval_steps")
    has_same_keys = all(_agree(then["config"].get(key), now["config"][key]) for key in keys)
    return has_same_keys and then["data_fingerprint"] == now["data_fingerprint"]


def _agree(old: object, new: object) -> bool:
    """Whether two settings are equal, but for fields that are newer than the old one."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(value, new.get(key)) for key, value in old.items())
    return old == new


# Exports.


def base_checksums_beside(checkpoint: epath.Path) -> Mapping[str, int] | None:
    """Returns what a run's checkpoint knows of its base, which an adapter of 0.1.0 lacks."""
    manifest = json_object(checkpoint / "checkpoint.json")
    return None if manifest.get("base_is_given") else manifest.get("base_checksums")


def is_final_export(folder: epath.Path, step: int, metrics: Iterable[Fields]) -> bool:
    """Whether an export of 0.1.0, whose `step` is only the last logged one, ended its run."""
    run = folder / "run.json"  # each resume rewrites it
    if json_object(run).get("library_version") != FIRST_RELEASE:
        return False
    is_of_last_attempt = (folder / METADATA).stat().mtime >= run.stat().mtime
    return is_of_last_attempt and all(line["step"] <= step for line in metrics)


# Which files are ours, where no ledger says so. 0.1.0 kept none.


def unrecorded_export(folder: epath.Path, names: Iterable[str]) -> set[str]:
    """Returns those of a folder's files that are as 0.1.0 exported them."""
    if not {"format_version", "chat", "token_ids"} <= json_object(folder / METADATA).keys():
        return set()
    exported_at = (folder / METADATA).stat().mtime
    latest = exported_at + (SECONDS_AFTER_IN_A_BUCKET if is_remote(folder) else SECONDS_AFTER)
    checkpoints = [path for path in entries(folder) if path.name.startswith("checkpoint-")]
    assets = [json_object(path / "checkpoint.json").get("assets") for path in checkpoints]
    digests = [each for each in assets if isinstance(each, dict)]

    def is_unchanged(name: str) -> bool:
        path = folder / name
        written_at = path.stat().mtime
        if name.endswith(".safetensors"):
            with path.open("rb") as file:
                has_header = file.read(9)[8:] == b"{"  # JSON, after its length in eight bytes
            return written_at <= latest and has_header
        is_asset = name not in (*CONFIGS, "README.md") and not name.endswith(".index.json")
        if digests and is_asset:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            return any(each.get(name) == digest for each in digests)
        if not exported_at - SECONDS_BEFORE <= written_at <= latest:
            return False
        if name == "README.md":
            return bool(FIRST_CARD.fullmatch(path.read_bytes().decode(errors="replace")))
        if name in CONFIGS:
            return as_json(json_object(path)) == path.read_bytes()
        return not name.endswith(".json") or bool(json_object(path))

    return {name for name in names if is_plain_file(folder / name) and is_unchanged(name)}


def is_unrecorded_run_file(path: epath.Path, is_beside_our_run: Callable[[], bool]) -> bool:
    """Whether one of a run's small files has the keys and the layout that we give it."""
    content = json_object(path)
    if path.name == "trainer_state.json" or path.name.endswith("_results.json"):
        if json.dumps(content, indent=2).encode() != path.read_bytes():
            return False
        keys = " ".join(content)
        if path.name == "trainer_state.json":
            return keys == STATE_KEYS
        if keys.startswith(TRAIN_RESULT_KEYS):  # transformers' are the same
            return is_beside_our_run()
        return EVAL_RESULT_KEYS.search(keys) is not None
    if as_json(content) != path.read_bytes():
        return False
    if path.name != "samples.json":
        return content.keys() == {"format_version", "library_version", "header", "config"}
    samples = content.get("samples")
    if len(content) != 1 or not isinstance(samples, list):
        return False
    forms = ({"prompt", "before"}, {"prompt", "after"}, {"prompt", "before", "after"})
    return all(isinstance(sample, dict) and sample.keys() in forms for sample in samples)


def is_unsealed_report(page: bytes) -> bool:
    """Whether a page is a report of 0.1.0, which did not end in its own hash."""
    return bool(FIRST_REPORT_ENDING.search(page))
