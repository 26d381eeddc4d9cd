"""Chooses the tokens whose vectors an adapter trains by itself, and those that start afresh."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from easydel_core.errors import UserError, some_of
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.spec import ModelSpec
from easydel_like.assembly.untrained_tokens import untrained_tokens
from easydel_like.config.program_keys import fixed_settings
from easydel_like.console import log, note_no_effect
from easydel_like.data import Examples
from easydel_like.data.images.imager import imager_of
from easydel_like.models.parameters import EMBEDDINGS, HEAD
from easydel_like.runtime.reuse import reused

Tokens = dict[str, list[int]]  # ids, by the table's path


def with_untrained_tokens(
    assembly: Assembly, examples: Examples, resumed_config: Mapping[str, Any]
) -> Assembly:
    """Returns the model with the tokens trained that the data needs and the base never learnt.

    Where they cannot be trained, it refuses. With `fix_untrained_tokens`, they also start
    afresh. Every host must call this together.

    Args:
      assembly: The model as it is configured.
      examples: The training data.
      resumed_config: That of the checkpoint to go on from, whose choice holds, or else empty.
    """
    config = assembly.config
    if not config.fix_untrained_tokens or config.lora_model_dir:
        return _with_trained_tokens(assembly, examples, resumed_config, {})
    tokens = _tokens_to_reset(assembly, examples)
    assembly = _with_trained_tokens(assembly, examples, resumed_config, tokens)
    for path, ids in tokens.items():
        if frozen := [token for token in ids if not _trains_token(assembly.spec, path, token)]:
            raise UserError(
                f"fix_untrained_tokens would reset the tokens {frozen} in "
                f"{assembly.spec.parameters[path].module(None)}, where they are not trained. Train "
                "them with unfrozen_parameters or, with an adapter, with "
                "peft_trainable_token_indices or lora_modules_to_save."
            )
    if not tokens:
        note_no_effect(["fix_untrained_tokens (the data uses no untrained token)"])
        return assembly
    if not resumed_config:
        ids = sorted(set().union(*tokens.values()))
        log.info("The tokens %s start at the mean of the other tokens' vectors.", ids)
    return dataclasses.replace(assembly, reset_tokens=tokens)


def _tokens_to_reset(assembly: Assembly, examples: Examples) -> Tokens:
    spec = assembly.spec
    given = assembly.config.fix_untrained_tokens
    named = given if isinstance(given, list) else []
    if max(named, default=0) >= spec.arch.vocab_size:
        raise UserError(
            f"fix_untrained_tokens has {max(named)}. Give ids below {spec.arch.vocab_size}."
        )
    base = assembly.source.base_weights(spec)
    found = {
        path: sorted({*named, *untrained_tokens(base, path, sorted(ids), spec.mesh)})
        for path, ids in _needed_tokens(assembly, examples).items()
    }
    return {path: ids for path, ids in found.items() if ids}


def _trains_token(spec: ModelSpec, path: str, token: int) -> bool:
    if path in spec.row_masks:
        return bool(np.ravel(spec.row_masks[path])[token])
    rows = spec.adaptation.tokens.get(path, ()) if spec.adaptation else ()
    return spec.formats[path].trained or token in rows


def _with_trained_tokens(
    assembly: Assembly, examples: Examples, resumed_config: Mapping[str, Any], reset: Tokens
) -> Assembly:
    config = assembly.config
    is_open = config.peft_trainable_token_indices is None and not config.lora_model_dir
    if (
        is_open
        and config.adapter
        and (chosen := resumed_config.get("peft_trainable_token_indices"))
    ):
        assembly = assembly.with_trainable_tokens(chosen)
    found = _frozen_and_untrained(assembly, examples, reset)
    if not found:
        return assembly

    tokenizer = assembly.assets.tokenizer
    ids = sorted(set().union(*found.values()))
    names = some_of(map(str, ids if tokenizer is None else tokenizer.convert_ids_to_tokens(ids)))
    parameters = assembly.spec.parameters
    by_module = {parameters[path].module(None).rpartition(".")[2]: found[path] for path in found}
    if is_open and not resumed_config and _can_train_tokens(assembly):
        log.info(
            "The base model never learnt %s, so the adapter also trains their embeddings. "
            "peft_trainable_token_indices: [] turns this off.",
            names,
        )
        return assembly.with_trainable_tokens(ids if assembly.spec.arch.tied else by_module)
    table = parameters[EMBEDDINGS].module(None).rpartition(".")[2]
    problem = (
        f"The data uses {names}, whose embeddings are untrained and frozen, so the model cannot "
        "learn to read or write them, and may never stop. Train them in a new adapter, with "
        f"peft_trainable_token_indices left unset or with lora_modules_to_save: [{table}, lm_head]."
    )
    is_chosen = config.peft_trainable_token_indices is not None
    if examples.trained(ids) and not is_chosen and not resumed_config:
        raise UserError(f"{problem} To go on without, set peft_trainable_token_indices: [].")
    log.warning("%s", problem)
    return assembly


def _needed_tokens(assembly: Assembly, examples: Examples) -> dict[str, set[int]]:
    """Returns the added tokens whose vectors the data needs, by the table's path."""
    tokenizer = assembly.assets.tokenizer
    added = [] if tokenizer is None else list(tokenizer.get_added_vocab().values())
    if assembly.spec.arch.tower and (imager := imager_of(tokenizer)):
        added = [token for token in added if token != imager.token_id]  # an image takes its place
    # A head needs a token's vector only if the token is ever predicted.
    needed = {EMBEDDINGS: examples.used(added), HEAD: examples.trained(added)}
    return {path: ids for path, ids in needed.items() if path in assembly.spec.parameters}


def _frozen_and_untrained(assembly: Assembly, examples: Examples, reset: Tokens) -> Tokens:
    spec = assembly.spec
    adaptation = spec.adaptation
    if adaptation is None or (spec.arch.gives_score and not reset):
        return {}
    base = assembly.source.base_weights(spec)
    found = {}
    for path, ids in _needed_tokens(assembly, examples).items():
        if path in spec.frozen_paths and path not in adaptation.ranks:
            trained = set(adaptation.tokens.get(path, ()))
            candidates = tuple(sorted(ids - trained))
            key = ("untrained tokens", fixed_settings(assembly.config), path, candidates)
            look = partial(untrained_tokens, base, path, candidates, spec.mesh)
            untrained = reset.get(path) or reused(key, look)
            found[path] = sorted(set(untrained) - trained)
    return {path: ids for path, ids in found.items() if ids}


def _can_train_tokens(assembly: Assembly) -> bool:
    """Whether PEFT would read the result as we mean it, and no recipe holds the tables' zeros."""
    spec = assembly.spec
    is_parted = assembly.source.base_config.tie_word_embeddings and not spec.arch.tied
    return not is_parted and not spec.sparse.keys() & {EMBEDDINGS, HEAD}
