"""The devices' metrics as plain floats under readable names."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from easydel_core.errors import UserError
from easydel_like.hub.peft import tensor_name
from easydel_like.hub.peft_experts import factor_name
from easydel_like.models.declaration import Parameter
from easydel_like.models.parameters import owner
from easydel_like.objectives.metrics import Occasional
from easydel_like.reporting.callback import Record
from easydel_like.reporting.metric_names import TRAINER_METRICS, is_per_tensor
from easydel_like.runtime.chips import chip_of
from easydel_like.step.flops import FlopCounter
from easydel_like.step.forward import Totals, loss_terms
from easydel_like.step.job import Job
from easydel_like.step.train_step import StepMetrics
from easydel_like.step.updater import UpdateMetrics

Join = Callable[[float, float], float]


def totals_record(job: Job, totals: Totals) -> Record:
    """Divides the metrics of an update or an evaluation, and counts its tokens."""
    means = {
        name: _float(mean.total) / (_float(mean.weight) or 1)
        for name, mean in totals.metrics.items()
        if _float(mean.weight) or not isinstance(mean, Occasional)
    }
    terms = loss_terms(totals.metrics)
    means["loss"] = sum(coefficient * means[name] for name, coefficient in terms.items())
    means |= job.objective.derived_metrics(means)
    for name in means:
        if name in TRAINER_METRICS or is_per_tensor(name) or name.startswith("eval_"):
            raise UserError(
                f"The objective has a metric {name!r}, and the trainer keeps that name for its "
                "own. Rename it."
            )
    workload = totals.workload
    return means | {
        "tokens": int(workload.tokens),
        "supervised_tokens": int(workload.supervised_tokens),
    }


class _NamedTensor(NamedTuple):
    place: int  # in its stack
    name: str  # as transformers or PEFT has it


class Recorder:
    """Turns an update's metrics into a line of `metrics.jsonl`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._count_flops = FlopCounter.of(job.spec)

    def __call__(self, metrics: StepMetrics, seconds: float) -> Record:
        self._check_normalizers(metrics)
        workload = metrics.totals.workload
        flops = self._count_flops(*(float(count) for count in workload if count is not None))
        record = totals_record(self._job, metrics.totals) | {
            "step_time": seconds,
            "tokens_per_second": float(workload.tokens) / seconds,
            "flops": flops,
            "flops_per_second": flops / seconds,
        }
        if chip := chip_of(self._job.mesh):
            record["mfu"] = flops / seconds / (chip.peak_flops * self._job.mesh.size)
        return record | self.of_update(metrics.update)

    def of_update(self, metrics: UpdateMetrics) -> Record:
        """Returns what the optimiser measured."""
        record: Record = {
            "grad_norm": float(metrics.grad_norm),
            "learning_rate": float(metrics.learning_rate),
            "skipped_steps": int(metrics.skipped),
        }
        record |= self._per_tensor("grad_norm/{}", metrics.tensor_norms)
        for name, value in metrics.optimizer_metrics.items():
            if name.startswith("step_"):
                template = "optim/step/{}." + name.removeprefix("step_")
                record |= self._per_tensor(
                    template, value, max if name == "step_max" else math.hypot
                )
            else:
                record[f"optim/{name}"] = float(value)
        return record

    def _check_normalizers(self, metrics: StepMetrics) -> None:
        """Refuses an objective whose gradient is not that of the loss which it logs."""
        for name in loss_terms(metrics.totals.metrics):
            weight = _float(metrics.totals.metrics[name].weight)
            normalizer = _float(metrics.normalizers[name])
            if not math.isclose(weight, normalizer, rel_tol=1e-3):
                raise UserError(
                    f"{type(self._job.objective).__name__}.loss gives {name!r} a weight of "
                    f"{weight:g} in this update, but its normalizers gives {normalizer:g}. Make "
                    "normalizers return the same sum; by default it counts supervised tokens."
                )

    @cached_property
    def _tensors_in(self) -> dict[str, list[_NamedTensor]]:
        """For each trained array, the tensors that it stacks."""
        spec = self._job.spec
        tensors = {}
        for array in spec.stacked:
            parameter, field = owner(array, spec.parameters)
            layers = parameter.layers
            if spec.adaptation and parameter.path in spec.adaptation.ranks:
                layers = [layer for layer in layers if spec.adaptation.rank(parameter, layer)]
            tensors[array] = [
                _NamedTensor(parameter.place(layer) or 0, self._name(parameter, field, layer))
                for layer in layers
            ]
        return tensors

    def _name(self, parameter: Parameter, field: str, layer: int | None) -> str:
        adaptation = self._job.spec.adaptation
        if adaptation and field and parameter.experts:
            return factor_name(parameter, field, layer, adaptation)
        return tensor_name(parameter, field, layer)

    def _per_tensor(
        self, template: str, values: Mapping[str, ArrayLike], join: Join = math.hypot
    ) -> Record:
        """Names each tensor's value. `join` serves the experts' B, which is two arrays here."""
        metrics: dict[str, float] = {}
        for array, tensors in self._tensors_in.items():
            per_layer = np.atleast_1d(values[array]).tolist()
            for tensor in tensors:
                key = template.format(tensor.name)
                value = per_layer[tensor.place]
                metrics[key] = join(metrics[key], value) if key in metrics else value
        return dict(metrics)


def _float(scalar: ArrayLike) -> float:
    return float(np.asarray(scalar))
