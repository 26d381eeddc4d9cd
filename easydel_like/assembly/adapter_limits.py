"""The adapters that PEFT cannot express, and those that a server would get wrong unmerged."""

import re

from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.spec import ModelSpec
from easydel_like.config import RunConfig
from easydel_like.models.declaration import Role
from easydel_like.models.multimodal import MultimodalConfig
from easydel_like.models.parameters import HEAD
from easydel_like.models.peft_names import is_forbidden

# Fields of a model's config that do not change its predictions.
OF_TRAINING = re.compile(r".*(dropout|pdrop)|router_aux_loss_coef|output_router_logits|use_cache")


def obstacle_to_peft(spec: ModelSpec) -> str | None:
    """Returns why no PEFT adapter would give the trained model, if none would."""
    adaptation = spec.adaptation
    model = spec.model.config
    if adaptation is None:
        return None
    if spec.sparse.keys() & adaptation.ranks:
        return "PEFT does not mask an update to its base's zeros"
    if any(spec.parameters[x].role is Role.EXPERT for x in adaptation.whole & {*spec.parameters}):
        return "PEFT cannot load whole experts"
    for parameter in map(spec.parameters.__getitem__, adaptation.ranks):
        module = parameter.module(parameter.layers[0])
        if is_forbidden(module, model):
            return f"PEFT refuses this model's adapters on {module.rpartition('.')[2]}"
    opens_as_text = isinstance(model, MultimodalConfig) and model.opens_as_text
    if opens_as_text and HEAD in adaptation.ranks and len(adaptation.ranks) > 1:
        return "under this model's text class, PEFT would adapt lm_head alone"
    return None


def changes_config(config: RunConfig) -> bool:
    """Whether the base predicts otherwise than its own config.json says."""
    return not all(map(OF_TRAINING.fullmatch, config.overrides_of_model_config))


def obstacle_to_serving(config: RunConfig, spec: ModelSpec, source: ModelSource) -> str | None:
    """Returns what the adapter has that a server such as vLLM would leave out, if anything."""
    if spec.adaptation is None:
        return None
    if spec.adaptation.tokens or spec.arch.vocab_size > source.base_config.vocab_size:
        return "trained tokens"
    if changes_config(config):
        return "changes to the base's config"
    if config.lora_rank_pattern or config.lora_alpha_pattern:
        return "scales by module"
    return None
