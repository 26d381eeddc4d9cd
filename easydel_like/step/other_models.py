"""Loads a job's reference and teacher."""

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly import first_weights
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.weights import Checksums
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights

FIRST_WEIGHTS = "base_model or lora_model_dir"  # the keys that they come from


class OtherModels:
    """A job's models that never change. It reads each when it is first needed.

    Args:
      job: Says which there are.
      source: Where the trained model started from.
      checksums: What they must be, by the key that names each, as an earlier attempt recorded.

    Attributes:
      checksums: Those that were given, and those of the models that have been read since.
    """

    def __init__(self, job: Job, source: ModelSource, checksums: Checksums | None = None) -> None:
        self._job = job
        self._source = source
        self.checksums = dict(checksums or {})
        self._weights: OtherWeights | None = None

    @property
    def weights(self) -> OtherWeights:
        """What the step and the evaluator read. A precomputed reference is not among it."""
        if self._weights is None:
            job = self._job
            holds_reference = job.uses_reference and not job.precomputes_reference
            self._weights = OtherWeights(
                reference=self.load_reference() if holds_reference else None,
                teacher=self._load("teacher_model") if job.config.teacher_model else None,
            )
        return self._weights

    def load_reference(self) -> Tree:
        """Reads the reference's weights, and does not keep them."""
        if "ref_model" in self._job.frozen_models:
            return self._load("ref_model")
        tensors, checksums = first_weights.load(self._job.spec, self._source)
        self._check(FIRST_WEIGHTS, checksums)
        return tensors

    def _load(self, key: str) -> Tree:
        weights = self._job.frozen_models[key].load()
        self._check(key, weights.base_checksums)
        return weights.frozen

    def _check(self, key: str, checksums: Checksums) -> None:
        found = sum(checksums.values())
        if self.checksums.setdefault(key, found) != found:
            raise UserError(
                f"The weights in {key} are not those that this run has been compared with so far. "
                "Put the originals back, or start in a new output_dir."
            )
