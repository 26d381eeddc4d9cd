"""The sampler of an online job, as `plan` compiles it: for prompts and answers of full length."""

import math
from typing import NamedTuple

from easydel_core.lora import merge
from easydel_like.batching.batch import BatchShape
from easydel_like.planning.estimates import Estimates, program_seconds
from easydel_like.rl.reward_model import RewardModel, names_a_model
from easydel_like.rl.rollouts import sampling_of
from easydel_like.rl.shape import shape_for
from easydel_like.runtime.chips import chip_of
from easydel_like.sampling.sampler import CompiledSampler, Sampler, SamplerSize
from easydel_like.step.job import Job
from easydel_like.step.source import longest_shape
from easydel_like.step.state import bytes_per_device

NOTE = "Every completion is taken to be as long as it may be, and rewards to take no time."


class PlannedSampler(NamedTuple):
    sampler: Sampler
    compiled: CompiledSampler

    @classmethod
    def of(cls, job: Job) -> "PlannedSampler":
        prompts, samples = job.round_size.prompts, job.round_size.samples
        longest = _longest_prompt(job)
        image_tokens = longest if job.arch.tower else 0
        size = SamplerSize(
            prompts,
            longest,
            samples,
            job.config.decode_batch_size,
            image_tokens,
            job.config.has_tools,
        )
        sampler = Sampler.of(job.model, job.mesh, sampling_of(job.config), size)
        return cls(sampler, sampler.compile(merge(*job.spec.abstract)))

    def added_to(self, step: Estimates, job: Job) -> Estimates:
        """Returns a step's estimates with its share of the round's sampling."""
        prefill, token = (program_seconds(job, each.as_text() or "") for each in self.compiled)
        if not step.values or prefill is None or token is None:
            return step
        size = job.round_size
        sampler = self.sampler
        chip = chip_of(job.mesh)
        assert chip is not None
        # The attention kernel is not in the compiler's cycles. At most, it reads the whole cache.
        token += bytes_per_device(sampler.programs.abstract_cache) / chip.hbm_bandwidth
        at_once = len(sampler.empty_prompts(_longest_prompt(job)).ids)
        waves = math.ceil(size.prompts / (sampler.programs.rows // size.samples))
        prefills = max(math.ceil(size.prompts / at_once), waves)
        round_seconds = prefills * prefill + waves * sampler.sampling.max_new_tokens * token
        sampling = (
            round_seconds / size.steps * (1 if job.config.has_rewards else job.config.kd_on_policy)
        )

        update = step.values["step_seconds"]
        slowing = update / (update + sampling)
        values = step.values | {
            "token_seconds": token,
            "sampling_seconds": sampling,
            "step_seconds": update + sampling,
            "tokens_per_second": step.values["tokens_per_second"] * slowing,
            "mfu": step.values["mfu"] * slowing,
        }
        limited_by = "sampling" if sampling > update else step.limited_by
        return Estimates(values, limited_by, [*step.notes, NOTE])


def full_shape(job: Job) -> BatchShape:
    """Returns the shape of any job's updates, if all its examples are as long as they may be."""
    if not job.config.is_online:
        return longest_shape(job)
    return shape_for(job, job.round_size, _longest_prompt(job), job.config.sequence_len)


def reward_model_bytes(job: Job) -> int:
    names = filter(names_a_model, job.config.reward_funcs if job.config.is_online else [])
    models = (RewardModel(str(name), job).model for name in names)
    return sum(bytes_per_device(model.spec.abstract.frozen) for model in models)


def _longest_prompt(job: Job) -> int:
    return job.config.sequence_len - job.config.max_completion_length
