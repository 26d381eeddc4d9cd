"""Chooses the tokens whose vectors an adapter trains, where the user has not."""

from collections.abc import Mapping
from typing import Any

from easydel_core.errors import some_of
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.untrained_tokens import untrained_tokens
from easydel_like.console import log
from easydel_like.data import Examples
from easydel_like.models.parameters import EMBEDDINGS, HEAD

Tokens = dict[str, list[int]]  # ids, by the table's path


def with_untrained_tokens(
    assembly: Assembly, examples: Examples, resumed_config: Mapping[str, Any]
) -> Assembly:
    """Returns the model with the tokens trained that the data needs and the base never learnt.

    Where they cannot be trained, it warns. Every host must call this together.

    Args:
      assembly: The model as it is configured.
      examples: The training data.
      resumed_config: That of the checkpoint to go on from, whose choice holds, or else empty.
    """
    config = assembly.config
    is_open = config.peft_trainable_token_indices is None and not config.lora_model_dir
    if (
        is_open
        and config.adapter
        and (chosen := resumed_config.get("peft_trainable_token_indices"))
    ):
        assembly = assembly.with_trainable_tokens(chosen)
    found = _frozen_and_untrained(assembly, examples)
    if not found:
        return assembly

    assert assembly.assets.tokenizer is not None
    ids = sorted(set().union(*found.values()))
    names = some_of(assembly.assets.tokenizer.convert_ids_to_tokens(ids))
    parameters = assembly.spec.parameters
    by_module = {parameters[path].module(None).rpartition(".")[2]: found[path] for path in found}
    if is_open and not resumed_config and _can_train_tokens(assembly):
        log.info(
            "The base model never learnt %s, so the adapter also trains their embeddings. "
            "peft_trainable_token_indices: [] turns this off.",
            names,
        )
        return assembly.with_trainable_tokens(ids if assembly.spec.arch.tied else by_module)
    log.warning(
        "The data uses %s, whose embeddings are untrained and frozen, so the model cannot learn "
        "to read or write them, and may never stop. Train them in a new adapter, with "
        "peft_trainable_token_indices left unset or with lora_modules_to_save: [%s, lm_head].",
        names,
        parameters[EMBEDDINGS].module(None).rpartition(".")[2],
    )
    return assembly


def _frozen_and_untrained(assembly: Assembly, examples: Examples) -> Tokens:
    spec = assembly.spec
    adaptation = spec.adaptation
    tokenizer = assembly.assets.tokenizer
    if adaptation is None or tokenizer is None or spec.arch.gives_score:
        return {}
    added = tokenizer.get_added_vocab().values()
    # A head needs a token's vector only if the token is ever predicted.
    needed = {EMBEDDINGS: examples.used(added), HEAD: examples.trained(added)}
    base = assembly.source.base_weights(spec)
    found = {}
    for path, ids in needed.items():
        if path in spec.frozen_paths and path not in adaptation.ranks:
            frozen = sorted(ids.difference(adaptation.tokens.get(path, ())))
            found[path] = untrained_tokens(base, path, frozen, spec.mesh)
    return {path: ids for path, ids in found.items() if ids}


def _can_train_tokens(assembly: Assembly) -> bool:
    """Whether PEFT would read the result as we mean it, and no recipe holds the tables' zeros."""
    spec = assembly.spec
    is_parted = assembly.source.base_config.tie_word_embeddings and not spec.arch.tied
    return not is_parted and not spec.sparse.keys() & {EMBEDDINGS, HEAD}
