"""The README.md of an export."""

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
    library, loader = ("peft", "AutoPeftModelForCausalLM") if is_adapter else ("transformers", "AutoModelForCausalLM")
    settings = ("sequence_len", "optimizer", "learning_rate", "lr_scheduler", "lora_r", "lora_alpha")
    sources = ", ".join(spec.path or "in-memory data" for spec in config.datasets)
    facts = {"data": sources} | {key: getattr(config, key) for key in settings} | dict(results)
    rows = [f"| {name} | {value:.4g} |" if isinstance(value, float) else f"| {name} | {value} |" for name, value in facts.items() if value]
    parts = [
        f"---\n{yaml.safe_dump(metadata | ({'base_model': base} if base else {}))}---",
        f"{kind} `{config.base_model}`, trained with easydel-like {__version__}.",
        *notes,
        f'```python\nfrom {library} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")\n```',
        "\n".join(["| Training | |", "|---|---|", *rows]),
    ]
    return "\n\n".join(parts) + "\n"
