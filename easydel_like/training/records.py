"""Device metrics as plain floats under readable names."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from easydel_like.hub.peft import tensor_name
from easydel_like.models.parameters import EMBEDDINGS, HEAD, owner
from easydel_like.reporting.callback import Record
from easydel_like.training.chips import chip_of
from easydel_like.training.job import Job
from easydel_like.training.objective import Sums
from easydel_like.training.step import StepMetrics

LARGEST_EXPONENT = 700


def loss_record(job: Job, sums: Sums) -> Record:
    names = ("loss", "cross_entropy", "z_loss", "accuracy", "entropy")
    record = {name: float(getattr(sums, name)) / (float(sums.weight) or 1) for name in names}
    if job.aux_loss_coefficient:
        record["aux_loss"] = float(sums.aux_loss) / (float(sums.tokens) or 1)
        record["loss"] += job.aux_loss_coefficient * record["aux_loss"]
    record["perplexity"] = math.exp(min(record["cross_entropy"], LARGEST_EXPONENT))
    return record | {"tokens": int(sums.tokens), "supervised_tokens": int(sums.weight)}


class Recorder:
    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, metrics: StepMetrics, seconds: float) -> Record:
        sums = metrics.sums
        flops, chip = self.flops(float(sums.tokens), float(sums.weight), float(sums.pairs)), chip_of(self._job.mesh)
        record = loss_record(self._job, metrics.sums) | {
            "grad_norm": float(metrics.grad_norm),
            "learning_rate": float(metrics.learning_rate),
            "skipped_steps": int(metrics.skipped),
            "step_time": seconds,
            "tokens_per_second": float(metrics.sums.tokens) / seconds,
            "flops": flops,
            "flops_per_second": flops / seconds,
        }
        if chip:
            record["mfu"] = flops / seconds / (chip.peak_flops * self._job.mesh.size)
        record |= self._per_tensor("grad_norm/{}", metrics.tensor_norms)
        for name, value in metrics.recorded.items():
            is_per_tensor = name.startswith("step_")
            template = "optim/step/{}." + name.removeprefix("step_")
            record |= self._per_tensor(template, value) if is_per_tensor else {f"optim/{name}": float(value)}
        return record

    def flops(self, tokens: float, targets: float, pairs: float) -> float:
        """What the maths needs, so neither padding nor recomputation counts."""
        arch, (per_token, per_target) = self._job.arch, self._matmul_flops
        return per_token * tokens + per_target * targets + 12 * arch.heads * arch.head_dim * pairs

    @cached_property
    def _matmul_flops(self) -> tuple[float, float]:
        """A multiply and an add for each weight: forward, for the input's gradient, and for its own if trained."""
        job = self._job

        def cost(path: str) -> float:
            parameter = job.parameters[path]
            routed = job.arch.experts.per_token / parameter.experts if job.arch.experts and parameter.experts else 1
            return parameter.size * routed * (6 if job.forms[path].trained else 4) + 6 * job.adapter_size(path)

        layers = [
            path for path, parameter in job.parameters.items() if parameter.stacked and parameter.kind == "kernel"
        ]
        return sum(map(cost, layers)), cost(EMBEDDINGS if job.arch.tied else HEAD)

    @cached_property
    def _names(self) -> dict[str, list[tuple[int, str]]]:
        """For each trained array, the index and name of each tensor in it."""
        job, names = self._job, {}
        for array in job.stacked:
            parameter, field = owner(array, job.parameters)
            layers = [n for n in parameter.layers if not field or job.adaptation.rank(parameter, n)]  # type: ignore[union-attr]
            names[array] = [(layer or 0, tensor_name(parameter, field, layer)) for layer in layers]
        return names

    def _per_tensor(self, template: str, values: Mapping[str, Any]) -> Record:
        record: Record = {}
        for array, tensors in self._names.items():
            per_layer = np.atleast_1d(values[array]).tolist()
            record |= {template.format(name): per_layer[index] for index, name in tensors}
        return record
