"""`rollout_func`: a user's function draws the rollouts, as in TRL."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.data import PromptRow
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.data.tokenizing import check_ids
from easydel_like.rl.players import Played, Prompt, SingleTurn, require_room
from easydel_like.rl.reward_functions import Sample
from easydel_like.runtime import hosts
from easydel_like.runtime.importing import import_function
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.sampler import Sampler
from easydel_like.sampling.scheduler import Completion
from easydel_like.sampling.text import Prompts, prompt_ids

REQUIRED = ("prompt_ids", "completion_ids")
OWN_KEYS = (*REQUIRED, "logprobs", "env_mask")


@dataclasses.dataclass(frozen=True)
class RolloutSampler:
    """What `rollout_func` gets as its second argument.

    Attributes:
      processing_class: The run's tokenizer.
      encode: Returns the token ids of a text or of messages.
      sample: Returns an `Answer` to each of a list of prompts, from the current weights.
    """

    processing_class: Tokenizer | None
    encode: Callable[[Any], list[int]]
    sample: Callable[[Prompts], list[Answer]]


class OwnRollouts(SingleTurn):
    """Sampling needs all hosts, so each calls the function with all of a round's prompts."""

    def __init__(self, config: RunConfig, assets: ModelAssets) -> None:
        super().__init__(config, assets)
        given = config.rollout_func
        assert given is not None
        self._function = import_function(given, "rollout_func") if isinstance(given, str) else given

    def __call__(
        self, sampler: Sampler, params: Tree, prompts: Sequence[Prompt], seed: Sequence[int]
    ) -> Played:
        given = copy.deepcopy([prompt.row.prompt for prompt in prompts])
        result = _checked(
            self._function(given, self._own_sampler(sampler, params, seed)), len(prompts)
        )
        digest = repr([result.get(key) for key in (*REQUIRED, "env_mask")]).encode()
        hosts.require_agreement({"what rollout_func returned": xxhash.xxh3_64_hexdigest(digest)})
        samples = []
        for number, (row, _) in enumerate(prompts):
            own = {key: values[number] for key, values in result.items()}
            prompt, ids = (list(map(int, own[key])) for key in REQUIRED)
            sampled = list(map(bool, own.get("env_mask", [True] * len(ids))))
            where = f"rollout_func, for {row.where}"
            if not prompt or not 0 < len(ids) == len(sampled) <= sampler.sampling.max_new_tokens:
                raise UserError(
                    f"{where}: it gave a prompt of {len(prompt)} tokens, a completion of "
                    f"{len(ids)} and a mask of {len(sampled)}. None may be empty, and the last two "
                    "must be as long, and within max_completion_length."
                )
            check_ids(np.array(prompt + ids), sampler.model.module.arch.vocab_size, where)
            require_room(prompt, row, sampler)
            completion = Completion(ids, [], ids[-1] in self.assets.stop_ids)
            answer = self.answer(prompt, completion)._replace(sampled=sampled)
            extras = {key: value for key, value in own.items() if key not in OWN_KEYS}
            samples.append(Sample(row._replace(columns={**row.columns, **extras}), answer, prompt))
        return Played(samples, {})

    def _own_sampler(self, sampler: Sampler, params: Tree, seed: Sequence[int]) -> RolloutSampler:
        calls = 0

        def sample(prompts: Any) -> list[Answer]:
            nonlocal calls
            calls += 1
            each = [prompt_ids(self.assets, prompt) for prompt in prompts]
            for ids in each:
                require_room(ids, PromptRow("", {}, "rollout_func"), sampler)
            hosts.require_agreement({"its prompts": xxhash.xxh3_64_hexdigest(repr(each).encode())})
            return list(map(self.answer, each, sampler.complete(params, each, [*seed, calls])))

        return RolloutSampler(self.assets.tokenizer, partial(prompt_ids, self.assets), sample)


def _checked(result: object, count: int) -> Mapping[str, Any]:
    if not isinstance(result, Mapping) or not all(key in result for key in REQUIRED):
        raise UserError(
            f"rollout_func returned {result!r:.80}. Return a dict with {' and '.join(REQUIRED)}."
        )
    given = {key: values for key, values in result.items() if values is not None}
    for key, values in given.items():
        if not hasattr(values, "__len__") or len(values) != count:
            raise UserError(f"rollout_func's {key} must have an item for each of {count} prompts.")
    return given
