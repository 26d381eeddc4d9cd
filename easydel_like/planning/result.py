"""What `plan` returns, and how it reads."""

import dataclasses
from typing import Any

from easydel_like.console import as_table
from easydel_like.runtime.chips import GIB
from easydel_like.step.host_needs import HostNeeds

LIMITS = {
    "compute": "compute",
    "network": "the network",
    "host": "the link to the host",
    "sampling": "sampling",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the TPU compiler says of a job's train step. Bytes are per chip, and nothing was timed.

    Attributes:
      fits: Whether the step fits in a chip's memory.
      peak_hbm_bytes: The most memory that the step needs at once.
      hbm_limit_bytes: The memory that a program may use.
      settings: Keys to paste into a configuration, with `global_batch_size` in place of any
        `micro_batch_size`.
      kernels: The kernels that the step uses, in words.
      memory: The bytes of the weights, the optimiser's state, the activations and gradients, and
        what is kept on the host.
      estimates: `step_seconds` is the largest of `compute_seconds`, `network_seconds` and
        `host_seconds`, plus any `sampling_seconds`, for rows that are full. `tokens_per_second`
        and `mfu` follow from it, and so do `steps`, `hours` and `chip_hours` if the run's length is
        known. It is empty if the step was refused. docs/guides/performance.md has the rest.
      advice: What to change, if the step does not fit.
      hlo: The optimised module's text, if the step compiled.
      arguments_and_temporaries_bytes: The compiler's other measure of memory. It decides whether
        a step fits by the peak, and not by this.
      limited_by: Which of `compute`, `network`, `host` and `sampling` takes longest.
      notes: What the estimates leave out for this job.
      decode_hlo: For a job that samples, the module whose loop decodes a token for every row.
      host: What each of the slice's `hosts` needs: `download_bytes`, `memory_bytes` and
        `disk_bytes`.
      tower: A vision tower's part of the figures above: `weights_bytes`, and the `patches` and
        `matmul_flops` of a step.

    Example:
      >>> plan = easydel_like.plan("job.yaml", tpu="v5e-8")
      >>> if plan.fits:
      ...     print(plan.peak_hbm_bytes)
    """

    fits: bool
    peak_hbm_bytes: int
    hbm_limit_bytes: int
    settings: dict[str, Any]
    kernels: str
    memory: dict[str, int]
    estimates: dict[str, float]
    advice: list[str]
    hlo: str = dataclasses.field(repr=False, default="")
    arguments_and_temporaries_bytes: int | None = None
    limited_by: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    decode_hlo: str = dataclasses.field(repr=False, default="")
    host: dict[str, int] = dataclasses.field(default_factory=dict)
    tower: dict[str, float] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Gives the plan as `easydel-like plan --json` prints it.

        Returns:
          Every attribute but the modules, by name.

        Example:
          >>> json.dumps(plan.to_dict())
        """
        return {name: value for name, value in vars(self).items() if not name.endswith("hlo")}

    def __str__(self) -> str:
        lines = [*self._memory_lines(), f"Kernels: {self.kernels}", *self._time_lines()]
        if tower := self.tower:
            lines.append(
                f"Vision tower: {tower['weights_bytes'] / GIB:.2f} GiB of a chip's weights, and "
                f"{tower['matmul_flops'] / 1e12:,.1f} TFLOP for {tower['patches']:,} patches a step"
            )
        if self.host:
            lines.append(str(HostNeeds(**self.host)))
        lines += [f"Note: {note}" for note in self.notes]
        lines.append("Settings:")
        lines += [f"  {key}: {str(value).lower()}" for key, value in self.settings.items()]
        if self.advice:
            lines.append("To make it fit:")
            lines += [f"  - {line}" for line in self.advice]
        return "\n".join(lines)

    def _memory_lines(self) -> list[str]:
        verdict = "Fits" if self.fits else "Does not fit"
        peak = self.peak_hbm_bytes / GIB
        lines = [f"{verdict}: {peak:.2f} of {self.hbm_limit_bytes / GIB:.2f} GiB per chip"]
        for name, size in self.memory.items():
            if size:
                label = name.removesuffix("_bytes").replace("_", " ")
                lines.append(f"  {label:<28}{size / GIB:6.2f} GiB")
        if both := self.arguments_and_temporaries_bytes:
            lines.append(
                f"A chip must hold that peak. Arguments plus temporaries: {both / GIB:.2f} GiB"
            )
        return lines

    def _time_lines(self) -> list[str]:
        estimates = self.estimates
        if self.limited_by is None:
            return []
        details = {
            "compute": f"of which attention {estimates['attention_seconds']:.2f} s",
            "network": f"for {estimates['collective_bytes'] / GIB:.1f} GiB into each chip",
        }
        if estimates["host_bytes"]:
            details["host"] = f"for {estimates['host_bytes'] / GIB:.1f} GiB to the host and back"
        if "sampling_seconds" in estimates:
            details["sampling"] = f"at {1000 * estimates['token_seconds']:.1f} ms a token"
        lines = [
            f"Estimates, not timings: at least {estimates['step_seconds']:.2f} s a step and at "
            f"most {estimates['mfu']:.0%} MFU, limited by {LIMITS[self.limited_by]}"
        ]
        for name, detail in details.items():
            lines.append(f"  {name:<28}{estimates[f'{name}_seconds']:6.2f} s, {detail}")
        if "hours" in estimates:
            lines.append(
                f"Whole run: {estimates['steps']:,} steps, {estimates['hours']:,.2f} hours, "
                f"{estimates['chip_hours']:,.1f} chip-hours"
            )
        return lines


class Plans(dict[str, Plan]):
    """A job's `Plan` for each of several slices, by the slice's name. It prints as a table.

    Example:
      >>> plans = easydel_like.plan("job.yaml", tpu=["v4-8", "v5e-8"])
      >>> print(plans)
    """

    def to_dict(self) -> dict[str, Any]:
        """Gives the plans as `easydel-like plan --json` prints them.

        Returns:
          Each plan's `to_dict()`, by the slice's name.

        Example:
          >>> json.dumps(plans.to_dict())
        """
        return {name: plan.to_dict() for name, plan in self.items()}

    def __str__(self) -> str:
        heading = ["Slice", "Fits", "GiB", "Rows", "Mesh", "Step s", "Limit", "Hours", "Chip-hours"]
        rows = [heading, *([name, *_cells(plan)] for name, plan in self.items())]
        lines = [as_table(rows)]
        notes = dict.fromkeys(note for plan in self.values() for note in plan.notes)
        lines.append(
            "These are estimates, not timings. Plan one slice for its settings and advice."
        )
        return "\n".join([*lines, *(f"Note: {note}" for note in notes)])


def _cells(plan: Plan) -> list[str]:
    def estimate(name: str) -> str:
        return f"{plan.estimates[name]:,.2f}" if name in plan.estimates else "-"

    return [
        "yes" if plan.fits else "no",
        f"{plan.peak_hbm_bytes / GIB:.2f} of {plan.hbm_limit_bytes / GIB:.2f}",
        str(plan.settings["global_batch_size"]),
        str(plan.settings["sharding_array"]),
        estimate("step_seconds"),
        plan.limited_by or "-",
        estimate("hours"),
        estimate("chip_hours"),
    ]
