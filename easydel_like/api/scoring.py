"""`load_model`: a stored model's logits and log-probabilities."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_core.mesh import round_up
from easydel_like.assembly.assets import ModelAssets
from easydel_like.batching.packing import row_length_for
from easydel_like.data.example import images_of
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.models.model import LanguageModel
from easydel_like.outputs.opening import open_model
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.text import Prompt, PromptFormat, prompt_ids

Ids = Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedModel:
    """A model with its weights on the devices. `load_model` makes one.

    A prompt is a text or a list of messages, which is written as `generate` would, or token ids.

    Attributes:
      model: Computes the logits of a batch, as `model(ids, mask, params=params).logits`.
      params: The weights, with any adapter unmerged.

    Example:
      >>> tuned = easydel_like.load_model("model-out")
      >>> tuned.log_probs("What is the capital of Italy?", "Rome.").sum()
    """

    model: LanguageModel
    params: Tree = dataclasses.field(repr=False)
    _assets: ModelAssets = dataclasses.field(repr=False)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, with its chat template."""
        return self._assets.tokenizer

    def logits(
        self, prompt: Prompt | Ids, *, chat: bool | None = None
    ) -> Float[np.ndarray, "length vocabulary"]:
        """Computes the logits after each of a prompt's tokens.

        Args:
          prompt: A text, a list of messages, or token ids.
          chat: Whether a text is a user's turn. By default it is, unless training used plain text.

        Returns:
          Float32 logits. The last row is for the token that would follow the prompt.
        """
        ids = self._prompt_ids(prompt, chat)
        return hosts.to_host(self._padded_logits(ids))[0, : len(ids)]

    def log_probs(
        self, prompt: Prompt | Ids, completion: str | Ids, *, chat: bool | None = None
    ) -> Float[np.ndarray, " completion"]:
        """Computes the log-probability of each token of a completion, given all before it.

        Args:
          prompt: A text, a list of messages, or token ids.
          completion: A text or token ids. No end-of-turn token is added. A token that lies across
            the end of the prompt counts as the completion's, as in training.
          chat: As in `logits`.

        Returns:
          A float32 for each token. Their sum is the completion's log-probability.
        """
        if self.model.config.is_reward_model:
            raise UserError("A reward model predicts no tokens. Its score is the last of logits().")
        before = self._prompt_ids(prompt, chat)
        if isinstance(completion, str):
            before, after = self._joined(before, completion)
        else:
            after = _as_ids(completion, "completion")
        ids = before + after
        logits = self._padded_logits(ids)
        targets = np.pad(ids[1:], (0, logits.shape[1] - len(ids) + 1)).astype(np.int32)
        return hosts.to_host(_log_probs_of(logits, targets))[len(before) - 1 : len(ids) - 1]

    def _prompt_ids(self, prompt: Prompt | Ids, chat: bool | None) -> list[int]:
        if isinstance(prompt, str) or (len(prompt) and isinstance(prompt[0], Mapping)):
            prompt = prompt_ids(self._assets, cast(Prompt, prompt), PromptFormat(chat))
        if images_of(prompt):
            raise UserError("A prompt has an image. Score it with `Learner.log_probs`.")
        return _as_ids(prompt, "prompt")

    def _joined(self, prompt: list[int], completion: str) -> tuple[list[int], list[int]]:
        """Tokenises a completion where it stands, since alone it might gain a leading space."""
        tokenizer = self.tokenizer
        if tokenizer is None:
            raise UserError("The model has no tokenizer. Give the completion as token ids.")
        text = tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        alone = tokenizer.encode(text, add_special_tokens=False)
        whole = tokenizer.encode(text + completion, add_special_tokens=False)
        shared = common_prefix_length(alone, whole)
        kept = len(prompt) - (len(alone) - shared)
        if kept < 1:  # nothing would be left to predict the first token from
            return prompt, tokenizer.encode(completion, add_special_tokens=False)
        return prompt[:kept], whole[shared:]

    def _padded_logits(self, ids: list[int]) -> Float[Array, "1 length vocabulary"]:
        """Pads to one of a few lengths, so that few programs are compiled."""
        ring = 2 * self.model.mesh_of(self.params).shape["sp"]
        padding = (0, round_up(row_length_for(len(ids)), ring) - len(ids))
        mask = np.pad(np.ones(len(ids), np.int32), padding)
        return self.model(np.pad(ids, padding)[None], mask[None], params=self.params).logits


def _as_ids(given: object, name: str) -> list[int]:
    ids = np.asarray(given, dtype=object) if isinstance(given, list | tuple) else np.asarray(given)
    if ids.ndim != 1 or not ids.size or not all(isinstance(x, int | np.integer) for x in ids):
        raise UserError(
            f"{name} is {given!r:.60}: expected one text, or one list of token ids or of messages. "
            "For a batch of ids, call model(ids, mask, params=params)."
        )
    return list(map(int, ids))


@jax.jit
def _log_probs_of(logits: jax.Array, targets: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(logits[0])[np.arange(len(targets)), targets]


@releasing_arrays()
def load_model(source: str | os.PathLike[str], **keys: Any) -> LoadedModel:
    """Loads a model onto the devices, to compute its logits and log-probabilities.

    Args:
      source: A model, an adapter, a checkpoint or a run's output folder.
      **keys: Keys of the run configuration, such as `base_model`, `bf16` and `sharding_array`.

    Returns:
      The model with its weights and its tokenizer.

    Example:
      >>> easydel_like.load_model("model-out").logits("Hello!")[-1].argmax()
    """
    hosts.start_runtime()
    opened = open_model(source, for_inference=True, **keys)
    return LoadedModel(opened.assembly.spec.model, opened.load().params, opened.assembly.assets)
