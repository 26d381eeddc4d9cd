"""A reward model that scores completions, on the mesh of the model that is trained."""

import os
from collections.abc import Sequence
from functools import cached_property, partial

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_core.precision import precision_for
from easydel_like.assembly.frozen_model import FrozenModel
from easydel_like.batching.packing import power_of_two_above
from easydel_like.config.online import Function
from easydel_like.data import encode_prompt
from easydel_like.data.chat.messages import Message
from easydel_like.data.chat.renderer import Renderer
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.models.decoder import CausalLM
from easydel_like.models.model import run_module
from easydel_like.models.tokens import Tokens
from easydel_like.rl.reward_functions import RewardFailed, Sample
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.interruption import heed_signals
from easydel_like.runtime.reuse import reused
from easydel_like.step.job import Job

SHORTEST_ROW = 64  # rows have this length times a power of two, which bounds the compilations
TOKENS_ON_A_DEVICE = 2048


def names_a_model(function: Function) -> bool:
    """Whether an entry of `reward_funcs` is a hub id or a folder, and not a function."""
    return isinstance(function, str) and ("/" in function or os.path.isdir(function))


class RewardModel:
    """Scores a prompt with its completion. It reads its weights when they are first needed."""

    def __init__(self, name: str, job: Job) -> None:
        self.model = FrozenModel.named("reward_funcs", name, job.spec, bits=None)
        self._job = job
        if not self.model.spec.arch.gives_score:
            raise UserError(
                f"reward_funcs has {name}, which predicts tokens. Name a model that gives a text "
                "one score, as reward_model: true makes."
            )

    @cached_property
    def _score(self) -> jax.stages.Wrapped:
        module, mesh = self.model.spec.model.module, self._job.mesh
        return reused(
            ("reward model", module, mesh),
            lambda: jax.jit(
                partial(_scores, module),
                out_shardings=NamedSharding(mesh, PartitionSpec()),
                compiler_options=compiler_options(mesh),
            ),
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.model.own_tokenizer()
        if tokenizer is None:
            raise UserError(f"The reward model {self.model.files.name} has no tokenizer. Add it.")
        return tokenizer

    @cached_property
    def _params(self) -> Tree:
        return self.model.load().frozen

    def __call__(self, samples: Sequence[Sample]) -> np.ndarray:
        """Returns each sample's score. Every host must call this together."""
        texts = [self._ids(sample) for sample in samples]
        length = max(power_of_two_above(max(map(len, texts))), SHORTEST_ROW)
        rows = self._job.data_shards * max(TOKENS_ON_A_DEVICE // length, 1)
        scores = []
        for first in range(0, len(texts), rows):
            heed_signals()
            ids = np.zeros((rows, length), np.int32)
            mask = np.zeros_like(ids)
            for row, text in enumerate(texts[first : first + rows]):
                ids[row, : len(text)] = text
                mask[row, : len(text)] = 1
            params = self._params
            with jax.set_mesh(self._job.mesh):
                scores.append(self._score(params, ids, mask))
        return np.concatenate(jax.device_get(scores))[: len(texts)]

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self.tokenizer, today=self._job.config.chat_template_date)

    def _encoded(self, whole: str | list[Message]) -> list[int]:
        """Returns a text with the BOS that a reward model is trained on, or a rendered chat."""
        if isinstance(whole, list):
            whole = self._renderer.render(whole, {})
        elif self._job.config.data_version > 1:
            return encode_prompt(self.tokenizer, whole, chat=False)
        return self.tokenizer.encode(whole, add_special_tokens=False)

    def _ids(self, sample: Sample) -> list[int]:
        """Returns the tokens up to the last that is no padding, at which transformers scores."""
        name = self.model.files.name
        whole = sample.row.prompt + sample.completion  # type: ignore[operator]
        try:
            ids = self._encoded(whole)
            self.model.spec.model.check_input(np.array([ids]), np.ones((1, len(ids)), int))
        except Exception as error:  # a template raises what it likes
            raise RewardFailed(f"The reward model {name} cannot read {sample}: {error}") from error
        pad_id = getattr(self.model.spec.model.config, "pad_token_id", None)
        while len(ids) > 1 and ids[-1] == pad_id:
            ids.pop()
        return ids


def _scores(
    module: CausalLM, params: Tree, ids: Int[Array, "rows length"], mask: Int[Array, "rows length"]
) -> Float[Array, " rows"]:
    output = run_module(module, params, Tokens.of(ids, mask))
    with precision_for(module.dtype):
        scores = output.logits(soft_cap=None)[..., 0]
    return scores[np.arange(len(ids)), mask.sum(1) - 1]
