"""Axolotl's plugins, and its keys for parallelism. Each function changes `keys` in place."""

from collections.abc import Mapping
from typing import Any

import yaml

from easydel_like.config import axolotl_keys as known
from easydel_like.config.refusals import Refusals
from easydel_like.console import log

Keys = dict[str, Any]  # values as the user gave them, not yet checked


def translate_plugins(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    """Notes or refuses each plugin. Those that are honoured act through their own keys."""
    plugins = keys.pop("plugins", [])
    for plugin in plugins if isinstance(plugins, list | tuple) else [plugins]:
        name = str(plugin).rpartition(".")[2]
        if name in known.KERNEL_PLUGINS:
            no_effect.append(f"{plugin} (the library has kernels of its own)")
        elif name not in known.HONOURED_PLUGINS:
            remedy = known.PLUGIN_REMEDIES.get(name, known.ANY_PLUGIN_REMEDY)
            refusals.add(f"The plugin {plugin} is not supported. {remedy}")
        elif known.HONOURED_PLUGINS[name] not in keys:
            no_effect.append(f"{plugin} ({known.HONOURED_PLUGINS[name]} is unset)")
    if "llmcompressor" in keys:
        _translate_compressor(keys, no_effect, refusals)


def _translate_compressor(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    block = keys.pop("llmcompressor")
    if not isinstance(block, Mapping) or not block.get("recipe"):
        refusals.add("llmcompressor has no recipe. Put one under llmcompressor: recipe.")
        return
    for name in block.keys() - {"recipe", "save_compressed"}:
        refusals.add(f"llmcompressor.{name} is not supported. Use recipe and save_compressed.")
    if block.get("save_compressed"):
        no_effect.append("llmcompressor.save_compressed (exports are dense, with their zeros)")
    recipe = block["recipe"]
    if "recipe" in keys:
        no_effect.append("llmcompressor.recipe (recipe is set)")
    else:
        is_nested = isinstance(recipe, dict)
        keys["recipe"] = yaml.safe_dump(recipe, sort_keys=False) if is_nested else recipe


def translate_parallelism(keys: Keys, no_effect: list[str], refusals: Refusals) -> None:
    """Turns the sizes of axolotl's axes into `sharding_array` and `expert_parallel`."""
    sizes = {name: keys.pop(name) for name in known.PARALLEL_SIZES if name in keys}
    if wrong := [name for name, size in sizes.items() if type(size) is not int or size < 1]:
        refusals.add(f"{wrong[0]} is {sizes[wrong[0]]!r}: expected a count of devices.")
        return
    experts = sizes.get("expert_parallel_size", 1)
    if experts > 1:
        keys.setdefault("expert_parallel", True)
    if "sharding_array" in keys:
        no_effect += [f"{name} (sharding_array is set)" for name in sizes]
    elif sizes:
        # The devices that hold different experts are fsdp's here, and an axis of their own there.
        fsdp = sizes["dp_shard_size"] * experts if "dp_shard_size" in sizes else -1
        keys["sharding_array"] = [
            sizes.get("dp_replicate_size", 1),
            fsdp,
            sizes.get("tensor_parallel_size", 1),
            sizes.get("context_parallel_size", 1),
        ]
        log.info("With %s, sharding_array is %s.", ", ".join(sizes), keys["sharding_array"])
