"""`plan_sweep`: a sweep's memory and time on a TPU slice, with no TPU at hand."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource
from easydel_like.console import as_table, labelled
from easydel_like.planning import lanes
from easydel_like.planning.estimates import SECONDS_IN_AN_HOUR, estimate_step
from easydel_like.planning.jobs import job_maker, with_auto_chosen
from easydel_like.planning.plan import compile_plan, memory_of, step_of
from easydel_like.planning.run_length import UnknownLength, check_total_tokens, steps_of_run
from easydel_like.planning.sampling import reward_model_bytes
from easydel_like.planning.slices import slice_devices
from easydel_like.runtime.chips import GIB
from easydel_like.runtime.reuse import reusing
from easydel_like.step.job import Job
from easydel_like.sweeps.alike import grouped, have_one_batch, padded_specs
from easydel_like.sweeps.grid import GridSource, check_lanes, points_of
from easydel_like.sweeps.halving import rungs, survivors


@dataclasses.dataclass(frozen=True)
class GroupPlan:
    """The plan of the trials that have one compiled step."""

    trials: list[int]
    trials_per_step: int
    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    step_seconds: float | None  # of all the trials that share it
    step_seconds_alone: float | None
    hours: float | None
    hours_alone: float | None  # if each trial ran by itself, and to its end
    advice: list[str]


@dataclasses.dataclass(frozen=True)
class SweepPlan:
    """What the TPU compiler says of a sweep. It prints as a table, and nothing was timed.

    Attributes:
      groups: One for each compiled step. It has the numbers of its `trials`, `trials_per_step`,
        `fits`, `peak_hbm_bytes`, `step_seconds` and `hours`, and the last two `_alone`.
      notes: What the figures leave out.

    Example:
      >>> plan = easydel_like.plan_sweep("job.yaml", {"lora_r": [8, 32]}, tpu="v5e-8")
      >>> plan.fits, plan.hours
    """

    groups: list[GroupPlan]
    notes: list[str]

    @property
    def fits(self) -> bool:
        """Whether every trial fits."""
        return all(group.fits for group in self.groups)

    @property
    def hours(self) -> float | None:
        """The estimate for all the steps, or None if a run's length is not known."""
        each = [group.hours for group in self.groups if group.hours is not None]
        return sum(each) if len(each) == len(self.groups) else None

    def to_dict(self) -> dict[str, Any]:
        """Gives the plan as `easydel-like plan --sweep FILE --json` prints it.

        Returns:
          Every attribute by name, and the highest `peak_hbm_bytes` of any group.

        Example:
          >>> json.dumps(plan.to_dict())
        """
        peak = max(group.peak_hbm_bytes for group in self.groups)
        whole = {"fits": self.fits, "peak_hbm_bytes": peak, "hours": self.hours}
        return whole | dataclasses.asdict(self)

    def __str__(self) -> str:
        rows = [["Trials", "In a step", "Fits", "GiB", "Step s", "Hours", "Hours one by one"]]
        for group in self.groups:
            times = (group.step_seconds, group.hours, group.hours_alone)
            rows.append(
                [
                    ",".join(map(str, group.trials)),
                    str(group.trials_per_step),
                    "yes" if group.fits else "no",
                    f"{group.peak_hbm_bytes / GIB:.2f} of {group.hbm_limit_bytes / GIB:.2f}",
                    *("-" if time is None else f"{time:,.2f}" for time in times),
                ]
            )
        lines = [as_table(rows), "These are estimates of the steps alone, and not timings."]
        if self.hours is not None:
            lines.append(f"Whole sweep: {self.hours:,.2f} hours")
        advice = dict.fromkeys(line for group in self.groups for line in group.advice)
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join([*lines, *(f"To make it fit: {line}" for line in advice)])


def plan_sweep(
    config: ConfigSource | None,
    grid: GridSource,
    *,
    tpu: str,
    halving: int | None = None,
    trials_per_step: int | None = None,
    total_tokens: float | None = None,
    **keys: Any,
) -> SweepPlan:
    """Compiles the steps that `sweep` would run, for a TPU slice. It needs only a config.json.

    Args:
      config: A YAML file's path, or a dict of its keys.
      grid: As for `sweep`.
      tpu: The slice, such as "v4-32".
      halving: As for `sweep`.
      trials_per_step: As for `sweep`.
      total_tokens: The tokens of one trial. By default they come from `max_steps` or the data.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The compiler's figures for memory and time. They are estimates, not timings.

    Example:
      >>> print(easydel_like.plan_sweep("job.yaml", {"lora_r": [8, 32]}, tpu="v5e-8"))
    """
    configs = [point.config for point in points_of(config, grid, keys)]
    share = share_trained(len(configs), halving)
    check_lanes(trials_per_step)
    check_total_tokens(total_tokens)
    return plan_on(slice_devices(tpu), configs, share, trials_per_step, total_tokens)


def share_trained(trials: int, halving: int | None) -> float:
    """Returns the share of all the trials' updates that halving leaves to be made."""
    ends = [*rungs(trials, halving), 1.0]
    total = 0.0
    left = trials
    for start, end in zip([0.0, *ends], ends, strict=False):
        total += left * (end - start)
        left = survivors(left, halving or 1)
    return total / trials


def plan_on(
    devices: Sequence[jax.Device],
    configs: Sequence[RunConfig],
    share: float,
    trials_per_step: int | None,
    total_tokens: float | None,
) -> SweepPlan:
    groups = []
    notes = []
    with reusing(), labelled("sweep", set()):
        jobs = [_job_of(config, devices) for config in configs]
        specs = padded_specs(jobs)
        jobs = [dataclasses.replace(job, spec=spec) for job, spec in zip(jobs, specs, strict=True)]
        try:
            lengths = [steps_of_run(job, total_tokens) for job in jobs]
        except UnknownLength as reason:
            lengths, notes = [], [str(reason)]
        for numbers in grouped(range(len(jobs)), lambda n: step_of(jobs[n]).program_key):
            steps = [lengths[number] for number in numbers] if lengths else []
            group = _plan_of([jobs[number] for number in numbers], steps, trials_per_step)
            hours = group.hours and group.hours * share
            groups.append(dataclasses.replace(group, trials=[n + 1 for n in numbers], hours=hours))
    if share < 1:
        notes.append(f"Halving leaves {share:.0%} of the updates, taken to cost what the first do.")
    return SweepPlan(groups, notes)


def _job_of(config: RunConfig, devices: Sequence[jax.Device]) -> Job:
    config = with_auto_chosen(config, None, None, devices)
    return job_maker(config, devices)(config)


def _plan_of(jobs: Sequence[Job], steps: Sequence[int], trials_per_step: int | None) -> GroupPlan:
    alone = compile_plan(jobs[0])
    peak, width = alone.peak_hbm_bytes, 1
    seconds = seconds_alone = alone.estimates.get("step_seconds")
    step = step_of(jobs[0])
    has_one_batch = have_one_batch([job.config for job in jobs])
    if alone.fits and (
        found := lanes.shared_step_for(step, len(jobs), has_one_batch, trials_per_step)
    ):
        shared, compiled = found
        width = shared.lanes
        peak = max(peak, memory_of(compiled).peak + reward_model_bytes(step.job))
        if seconds_alone is not None:
            estimates = estimate_step(step, compiled.as_text() or "", 0, width)
            sampling = width * alone.estimates.get("sampling_seconds", 0)
            seconds = estimates.values["step_seconds"] + sampling
    hours = hours_alone = None
    if steps and seconds is not None and seconds_alone is not None:
        longest = sum(max(steps[first : first + width]) for first in range(0, len(steps), width))
        hours = longest * seconds / SECONDS_IN_AN_HOUR
        hours_alone = sum(steps) * seconds_alone / SECONDS_IN_AN_HOUR
    return GroupPlan(
        [],
        width,
        alone.fits,
        peak,
        alone.hbm_limit_bytes,
        seconds,
        seconds_alone,
        hours,
        hours_alone,
        alone.advice,
    )
