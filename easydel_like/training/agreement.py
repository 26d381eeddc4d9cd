"""What the hosts of a run must have in common before it starts."""

import hashlib
from collections.abc import Mapping, Sequence

import jax

from easydel_like.assembly.assembly import Assembly
from easydel_like.data import Examples, PreparedData
from easydel_like.evaluation.answer_tasks import AnswerTask
from easydel_like.evaluation.tasks import Task
from easydel_like.hub.files import ModelFiles
from easydel_like.hub.peft import StoredAdapter
from easydel_like.hub.tensors import FLOATS, StoredTensor, model_tensors
from easydel_like.io.paths import is_remote
from easydel_like.runtime.hosts import from_all_hosts, require_agreement, together
from easydel_like.step.job import Job


def require_same_inputs(
    assembly: Assembly, job: Job, data: PreparedData, tasks: Sequence[Task | AnswerTask]
) -> None:
    if jax.process_count() > 1:
        of_tasks = {
            f"the data of {task.metric_name}": hashlib.sha256(task.facts.encode()).hexdigest()[:12]
            for task in tasks
        }
        facts = together(_describe_inputs, assembly, job, data) | of_tasks
        models = {key: model.files for key, model in job.frozen_models.items()}
        if assembly.source.files and assembly.source.given_params is None:
            models["base_model"] = assembly.source.files
        require_agreement(
            facts | {f"the digest of {key}'s weights": _describe(x) for key, x in models.items()}
        )


def _describe(files: ModelFiles) -> str:
    """Names a model's weights. Reading a little of each tensor from afar takes many requests."""
    address = files.name if files.is_hub or is_remote(files.name) else None
    if all(other and other == address for other in from_all_hosts(address)):
        return f"{address}@{files.revision}"
    return together(lambda: _sample_digest(model_tensors(files)))


def _describe_inputs(assembly: Assembly, job: Job, data: PreparedData) -> dict[str, object]:
    source = assembly.source
    facts = {f"base_model's {name}": value for name, value in source.base_config.as_given().items()}
    facts["the training data"] = _describe_examples(data.train)
    facts["the evaluation data"] = _describe_examples(data.eval)
    if source.adapter:
        adapter = StoredAdapter(source.adapter)
        digest = _sample_digest(adapter.tensors(source.base_config))
        facts |= {"the digest of lora_model_dir's weights": digest} | adapter.keys
    facts["the objective"] = job.config.method
    return facts


def _describe_examples(examples: Examples | None) -> str | None:
    return f"{len(examples)} examples, {examples.fingerprint[:12]}" if examples else None


def _sample_digest(tensors: Mapping[str, StoredTensor]) -> str:
    """Hashes each tensor's first row.

    Each host loads its own slices, so different files would otherwise blend unnoticed.
    """
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        if tensor.shape and tensor.stored_dtype in FLOATS:
            first_row = (slice(0, 1),) * max(len(tensor.shape) - 1, 1)
            digest.update(tensor.read(first_row).tobytes())
    return digest.hexdigest()[:12]
