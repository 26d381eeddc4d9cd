"""Runs every check, and presents the outcomes as text or JSON."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from easydel_like.checking import environment
from easydel_like.checking.cases import Workload, cases_of
from easydel_like.checking.collectives import check_collectives, check_hosts
from easydel_like.checking.comparison import compare
from easydel_like.checking.folder import check_folder
from easydel_like.checking.inputs import check_inputs
from easydel_like.checking.outcome import Outcome
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.io.paths import as_path
from easydel_like.runtime.hosts import require_agreement
from easydel_like.step.host_needs import HostNeeds


@dataclasses.dataclass(frozen=True)
class Report:
    versions: dict[str, str | None]
    devices: dict[str, Any]
    flags: dict[str, str]
    kernels: list[Outcome]
    hosts: list[Outcome]
    storage: list[Outcome]
    inputs: list[Outcome]
    host_needs: dict[str, int] | None = None

    @property
    def ok(self) -> bool:
        outcomes = (*self.kernels, *self.hosts, *self.storage, *self.inputs)
        return not any(outcome.failed for outcome in outcomes)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | dataclasses.asdict(self)

    def __str__(self) -> str:
        installed = [f"{name} {version}" for name, version in self.versions.items() if version]
        lines = [
            "Devices: {count} × {kind} on {hosts} host(s), {system}".format_map(self.devices),
            f"Versions: {', '.join(installed)}",
            *(f"{name}: {value}" for name, value in self.flags.items()),
        ]
        sections = {"Kernels": self.kernels, "Hosts": self.hosts, "Storage": self.storage}
        for title, outcomes in (sections | {"Inputs": self.inputs}).items():
            lines += ["", title, *map(_described, outcomes)] if outcomes else []
        if self.host_needs:
            lines += ["", str(HostNeeds(**self.host_needs))]
        lines += ["", "No check failed." if self.ok else "A check failed."]
        if any(outcome.failed and "(Pallas" in outcome.name for outcome in self.kernels):
            lines.append("Set `kernels: xla` to train without Pallas, and please report this.")
        return "\n".join(lines)


def _described(outcome: Outcome) -> str:
    timings = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in outcome.seconds.items())
    status = "FAILED" if outcome.failed else outcome.status
    notes = "; ".join(filter(None, [outcome.detail, timings]))
    return f"  {status:<9}{outcome.name}\n{'':<11}{notes}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.2f} ms"


def run_checks(workloads: Sequence[Workload], config: RunConfig) -> Report:
    """Checks the workloads' kernels, the job's files, and the hosts on the first one's mesh.

    Every host must call this together.
    """
    mesh = workloads[0].mesh
    cases = {str(case): case for workload in workloads for case in cases_of(workload)}
    require_agreement({"the list of kernels": list(cases)})
    log.info("Checking the hosts, the output folder and the inputs...")
    hosts = [check_hosts(), *check_collectives(mesh)]
    storage = [check_folder(as_path(config.output_dir), mesh)]
    inputs = check_inputs(config)
    kernels = []
    for number, case in enumerate(cases.values(), start=1):
        log.info("Checking kernel %d of %d, %s...", number, len(cases), case.name)
        kernels.append(compare(case))
    return Report(
        versions=environment.versions(),
        devices=environment.devices(),
        flags=environment.compiler_flags(),
        kernels=kernels,
        hosts=hosts,
        storage=storage,
        inputs=inputs,
    )
