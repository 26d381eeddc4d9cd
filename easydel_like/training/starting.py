"""Starts an attempt at a run: checks its folder, compiles, and loads or restores its arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.evaluation.best import Best, followed_metric
from easydel_like.learner.token_choice import with_untrained_tokens
from easydel_like.outputs import resume
from easydel_like.outputs.inputs import Inputs
from easydel_like.outputs.manifest import DataFingerprints, Manifest, run_facts
from easydel_like.outputs.run_folder import ResumePoint, RunFolder
from easydel_like.reporting.metric_names import without_per_tensor
from easydel_like.rl.source import SampledSource
from easydel_like.runtime import hosts
from easydel_like.step.source import Source, StoredSource, precompute_reference
from easydel_like.step.state import resized
from easydel_like.step.streaming import StreamedBatches
from easydel_like.training.announcements import announce_start
from easydel_like.training.decisions import Progress
from easydel_like.training.run_state import RunState
from easydel_like.training.setup import Setup


class Attempt(NamedTuple):
    """What one call to `train` works with."""

    folder: RunFolder
    source: Source
    facts: Manifest  # the part of a manifest that all its checkpoints share
    resumed_from: ResumePoint | None
    temporary_bytes: int  # of its own step, if it has one


def open_folder(run: RunState, config: RunConfig) -> RunFolder:
    """Settles which tensors are trained, and refuses a folder that cannot take the run."""
    folder = RunFolder(config, run.origin, Inputs.of(run.with_inputs(config)))
    setup = run.setup
    if run.progress.step == 0:
        setup = with_chosen_tokens(setup, folder.candidates)
        if setup is not run.setup:
            chosen = {"peft_trainable_token_indices", "merge_lora"}
            folder.config = folder.config.replace(**setup.job.config.model_dump(include=chosen))
    files = hosts.together(lambda: setup.assembly.files)
    folder.check(files, setup.total_steps, setup.room_needed())
    if setup is not run.setup:  # only now, so that a refusal leaves the choice open
        run.replace_setup(setup)
    return folder


def with_chosen_tokens(setup: Setup, checkpoints: Sequence[epath.Path]) -> Setup:
    """Returns the setup that trains the tokens which the data needs, or that a checkpoint did."""
    if setup.has_chosen_tokens:
        return setup
    stored = resume.stored_config(checkpoints)
    assembly = with_untrained_tokens(setup.assembly, setup.data.train, stored)
    return setup if assembly is setup.assembly else setup.with_assembly(assembly)


def start(run: RunState, folder: RunFolder, *, compiles: bool) -> Attempt:
    """Readies the learner and the source, from a checkpoint if there is one."""
    setup = run.setup
    learner = run.learner
    header = announce_start(setup)
    evaluated_on = setup.evaluator.fingerprint(followed_metric(run.config))
    fingerprints = DataFingerprints(setup.data.fingerprint, evaluated_on)
    facts = run_facts(folder.config, setup.assembly, setup.job, setup.total_steps, fingerprints)

    learner.state = None  # an earlier run's optimiser state makes room
    learner.has_lost_weights = False
    run.progress = Progress()
    run.history = []
    resumed = None
    if folder.candidates:
        learner.drop()
        resumed = resume.resume(folder.candidates, setup.step.stored_state, facts)
    learner.check_kernels(decodes=run.config.decodes)
    # This comes before loading, so that a job too large fails early.
    temporary_bytes = setup.compile() if compiles else 0
    point = None
    if resumed:
        point = _go_on_from(run, resumed, folder, facts)
    else:
        learner.start(setup.step.updater)
    source = _source(run, folder, resumed.manifest if resumed else {})
    folder.begin(header, setup.assembly.files, point)
    return Attempt(folder, source, facts, point, temporary_bytes)


def _go_on_from(
    run: RunState, resumed: resume.Resumed, folder: RunFolder, facts: Manifest
) -> ResumePoint:
    manifest = resumed.manifest
    point = ResumePoint(resumed.path, manifest["step"], manifest["owes_evaluation"])
    state = resized(resumed.state, run.setup.step.abstract_state)
    run.learner.restore(state, manifest, str(resumed.path))
    best = resume.comparable_best(manifest, facts)
    needs_best = run.config.load_best_model_at_end
    if needs_best and best.step and not folder.find_checkpoint(best.step, point):
        log.warning(
            "The best checkpoint so far, of step %d, is not there. load_best_model_at_end "
            "chooses among the evaluations from here on.",
            best.step,
        )
        best = Best()
    run.progress = Progress(point.step, best, point.owes_evaluation, resumed.path)
    lines = folder.metrics_until(point)
    run.history = hosts.together(lambda: list(map(without_per_tensor, lines)))
    log.info("Resuming from %s.", resumed.path)
    return point


def _source(run: RunState, folder: RunFolder, resumed: Manifest) -> Source:
    """Reads any reference and teacher, and returns the updates to train on."""
    setup = run.setup
    if isinstance(setup.batches, StreamedBatches):
        setup.batches.go_to(run.progress.step, resumed.get("stream"))
    source: Source
    if setup.rollouts:
        has_scored = any("reward" in line for line in run.history)
        show = folder.write_completions
        source = SampledSource(
            setup.rollouts, setup.batches, setup.total_steps, show, has_scored, resumed.get("round")
        )
    else:
        source = setup.offline
        stored = [x for x in (source, setup.evaluator.held_out) if isinstance(x, StoredSource)]
        precompute_reference(stored, run.learner)
    _ = run.learner.others.weights
    return source
