"""A `Learner`'s checkpoints. They have a run's format, so `export` and `generate` open them."""

import contextlib
import dataclasses

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config.section import MOST_STEPS
from easydel_like.evaluation.best import Best
from easydel_like.io.ledger import is_taken
from easydel_like.learner.base import BaseLearner
from easydel_like.outputs import resume, storage
from easydel_like.outputs.checkpoint_folders import checkpoint_path
from easydel_like.outputs.checkpoints import CheckpointWriter
from easydel_like.outputs.manifest import DataFingerprints, Manifest, run_facts
from easydel_like.runtime import hosts
from easydel_like.step.state import TrainState

NO_DATA = DataFingerprints("", None)


def save(learner: BaseLearner, folder: epath.Path, sample_calls: int) -> epath.Path:
    """Writes a checkpoint, and returns it once it is whole. Every host calls this together."""
    state = learner.state
    assert state is not None
    step = int(state.step)
    disks = storage.probe(folder)
    if disks is storage.Disks.MIXED:
        raise UserError(f"Only some hosts share {folder}. Give a folder that all share, or none.")
    path = checkpoint_path(folder, step)
    if any(hosts.from_all_hosts(is_taken(path))):
        raise UserError(f"{path} exists. Remove it, or give another folder.")
    changing = {"best": dataclasses.asdict(Best()), "owes_evaluation": False}
    manifest = {**_facts(learner), **learner.checksums, **changing, "sample_calls": sample_calls}
    writer = CheckpointWriter(folder, limit=0, in_parts=disks is storage.Disks.SEPARATE)
    with contextlib.closing(writer):
        writer.save(step, state, manifest, learner.assembly.files, spared_step=None)
        writer.wait()
    return path


def load(learner: BaseLearner, folder: epath.Path, abstract: TrainState) -> int:
    """Restores a checkpoint of the same settings. Returns how often it had sampled."""
    config = learner.job.config.replace(resume_from_checkpoint=str(folder))
    paths = resume.candidates(config)
    path, state, manifest = resume.resume(paths, abstract, _facts(learner))
    if manifest["base_checksums"] != learner.weights.base_checksums:
        raise UserError(f"{path} was trained beside other weights. Give its base as base_model.")
    learner.set_state(state)
    return manifest["sample_calls"]


def _facts(learner: BaseLearner) -> Manifest:
    return run_facts(learner.job.config, learner.assembly, learner.job, MOST_STEPS, NO_DATA)
