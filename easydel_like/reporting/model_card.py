"""The README.md of an export."""

import os
from collections.abc import Mapping
from typing import Any

import yaml

from easydel_like import __version__
from easydel_like.config import RunConfig


def model_card(
    config: RunConfig, base: str | None, results: Mapping[str, Any], *, is_adapter: bool, notes: list[str]
) -> str:
    """`base` is the base model's hub id, if it has one."""
    metadata = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["easydel-like", "sft", *["lora"] * (config.adapter is not None)],
    }
    kind = "A LoRA adapter for" if is_adapter else "A fine-tuned version of"
    origin = f"`{_public(config.base_model)}`" if config.base_model else "a model given in memory"
    library, loader = ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    parts = [
        f"---\n{yaml.safe_dump(metadata | ({'base_model': base} if base else {}))}---",
        f"{kind} {origin}, trained with easydel-like {__version__}.",
        *notes,
        f'```python\nfrom {library} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")\n```',
    ]
    # With no data, this is an adapter opened for export, and the configuration says nothing of its training.
    if config.datasets:
        rows = [f"| {name} | {_cell(x)} |" for name, x in (_settings(config) | dict(results)).items() if x is not None]
        parts.append("\n".join(["| Training | |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def _settings(config: RunConfig) -> dict[str, Any]:
    keys = ["sequence_len", "optimizer", "learning_rate", "lr_scheduler"]
    keys += ["lora_r", "lora_alpha"] if config.adapter and not config.lora_model_dir else []
    values = config.model_dump(include=set(keys))
    sources = ", ".join(_public(spec.path) if spec.path else "in-memory data" for spec in config.datasets)
    return {"data": sources} | {key: values[key] for key in keys}


def _public(path: str) -> str:
    """A card gets published, so it does not show the folders of the machine that wrote it."""
    return os.path.basename(os.path.normpath(path)) if path.startswith(("/", "~")) else path


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split()).replace("|", r"\|")
