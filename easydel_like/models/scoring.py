"""Reward models: any family's decoder, with one score in place of the logits."""

import dataclasses
import re

from easydel_core.errors import UserError
from easydel_like.models.architecture import Architecture
from easydel_like.models.config import SCORING_CLASS, PretrainedConfig


def architecture_of(config: PretrainedConfig) -> Architecture:
    """Returns the family's architecture, with the head, stacks and noise that the run asks for."""
    arch = config.architecture()
    if config.loads_tower:
        arch = config.with_tower(arch)
    if config.layer_groups or config.embedding_noise:
        arch = dataclasses.replace(
            arch, layer_groups=config.layer_groups, embedding_noise=config.embedding_noise
        )
    if not config.is_reward_model:
        return arch
    return dataclasses.replace(
        arch, gives_score=True, tied=False, logit_scale=1.0, logit_soft_cap=None
    )


def as_reward_model(config: PretrainedConfig) -> PretrainedConfig:
    """Returns the config that transformers reads as a classifier of sequences with one label."""
    if config.is_multimodal:
        raise UserError(
            f"A reward model cannot be made of a {config.model_type} checkpoint, which is "
            "multimodal. Use a text model."
        )
    return config.replace(
        architectures=[
            re.sub("(ForCausalLM|LMHeadModel)$", "", config.torch_class) + SCORING_CLASS
        ],
        id2label={"0": "LABEL_0"},
        label2id={"LABEL_0": 0},
        tie_word_embeddings=False,
    )
