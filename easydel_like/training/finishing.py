"""Ends a run: goes back to its best weights, exports them, and records their answers."""

from collections.abc import Callable, Sequence
from typing import Literal

from easydel_like.console import log
from easydel_like.evaluation.best import followed_metric
from easydel_like.evaluation.samples import SamplePrompt, warn_of_endless_answers
from easydel_like.evaluation.sparsity import sparsity_record
from easydel_like.outputs.run_folder import RunFolder
from easydel_like.reporting.callback import Record
from easydel_like.runtime.interruption import Abandoned, Stop
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.text import Request
from easydel_like.step.state import resized
from easydel_like.training.run_state import RunState
from easydel_like.training.starting import Attempt


def ends_in_export(run: RunState, folder: RunFolder, stop: Stop) -> bool:
    """An unfinished run is exported only where it cannot save a checkpoint."""
    has_only_weights = not folder.keeps_checkpoints and run.progress.step > 0
    return not stop.leaves_unfinished or has_only_weights


def finish(
    run: RunState,
    attempt: Attempt,
    write: Callable[[Record], None],
    prompts: Sequence[SamplePrompt],
) -> None:
    """Writes the result. `write` logs a line of metrics."""
    step = run.progress.step
    best_step = run.progress.best.step
    if run.config.load_best_model_at_end and best_step and best_step != step:
        _go_back_to(best_step, run, attempt)
    spec = run.setup.job.spec
    if spec.sparse:
        record = sparsity_record(spec, run.learner.params)
        share = 100 * record["sparsity"]
        log.info("Sparsity: %.2f%% of all weights, %s.", share, record["sparsity_structure"])
        if not any("sparsity" in line and line["step"] == step for line in run.history):
            write({"step": step} | record)
    run.exporter().write_result(attempt.folder.path)
    attempt.folder.remove_outdated_exports()
    try:
        record_samples(run, attempt.folder, prompts, "after")
    except Exception as error:  # the result is safe, and worth more than its samples
        log.warning("The answers after training could not be recorded: %s", repr(error))


def record_samples(
    run: RunState,
    folder: RunFolder,
    prompts: Sequence[SamplePrompt],
    moment: Literal["before", "after"],
) -> None:
    if not prompts:
        return
    sampling = Sampling(run.config.eval_max_new_tokens)
    try:
        answers = run.learner.answers(Request([prompt.ids for prompt in prompts], sampling))
    except Abandoned:  # the loop answers the signal, or else the run is over
        return
    pairs = zip(prompts, answers, strict=True)
    texts = {prompt.text: answer.text for prompt, answer in pairs}
    folder.write_samples(moment, texts, {prompt.text: prompt.thumbnails() for prompt in prompts})
    if moment == "after" and run.setup.data.end_of_turn_ids:
        warn_of_endless_answers(answers, run.config)


def _go_back_to(step: int, run: RunState, attempt: Attempt) -> None:
    log.info("Going back to step %d, which had the best %s.", step, followed_metric(run.config))
    run.learner.state = None  # the optimiser's state makes room; the last weights stay for now
    train_step = run.setup.step
    if state := attempt.folder.restore_best(step, attempt.resumed_from, train_step.stored_state):
        run.learner.set_state(resized(state, train_step.abstract_state))
        run.advance(restored_step=step)
