"""The README.md of an export."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from easydel_like import __version__
from easydel_like.config import RunConfig
from easydel_like.reporting.metric_names import LOW, is_evaluation_result, with_interval

TRAINING_METRICS = ("step", "epoch", "loss")
# PEFT loads the base's generation config, whose stop tokens may lack the one that ends a turn.
SNIPPET = """```python
from transformers import AutoTokenizer, GenerationConfig
{imports}

folder = "path/to/this/folder"
{loading}
tokenizer = AutoTokenizer.from_pretrained(folder)
generation = GenerationConfig.from_pretrained(folder, max_new_tokens=256)  # holds the stop tokens

{prompt}
ids = model.generate(**inputs, generation_config=generation)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(ids, skip_special_tokens=True))
```"""
# AutoPeftModelForCausalLM may build the text class, which lacks this adapter's modules.
MULTIMODAL_ADAPTER_IMPORTS = """from transformers import AutoModelForImageTextToText
from peft import PeftConfig, PeftModel"""
MULTIMODAL_ADAPTER = """adapter = PeftConfig.from_pretrained(folder)
base = AutoModelForImageTextToText.from_pretrained(
    adapter.base_model_name_or_path, revision=adapter.revision
)
model = PeftModel.from_pretrained(base, folder)"""
CHAT_PROMPT = """chat = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)"""
TEXT_PROMPT = (
    'inputs = tokenizer("Once upon a time", return_token_type_ids=False, return_tensors="pt")'
)
SCORING_SNIPPET = """```python
from transformers import AutoTokenizer
from {library} import {loader}

folder = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(folder)
# The score is read at the last token that is not this one.
model = {loader}.from_pretrained(folder, num_labels=1, pad_token_id={pad_id})

{text}
print(model(**inputs).logits.item())
```"""
SCORED_CHAT = """chat = [
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hi!"},
]
inputs = tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")"""
SCORED_TEXT = """text = "Once upon a time" + tokenizer.eos_token
inputs = tokenizer(text, return_token_type_ids=False, return_tensors="pt")"""
OWN_FAMILY = (
    "Its family, {}, is defined by its author's own code. Import that code before you open this "
    "folder with easydel-like. The code below works only if transformers has the family too."
)


def card_metrics(metrics: Mapping[str, Any]) -> dict[str, float | str | None]:
    """Picks what a card shows from a run's latest metrics."""
    names = [*TRAINING_METRICS, *filter(is_evaluation_result, metrics)]
    return {
        name: with_interval(metrics, name, ".4g")
        if metrics.get(name + LOW) is not None
        else metrics.get(name)
        for name in names
    }


def model_card(
    config: RunConfig,
    base: str | None,
    results: Mapping[str, float | str | None],
    *,
    is_adapter: bool,
    shows_merged: bool = False,
    is_chat: bool = False,
    is_multimodal: bool = False,
    notes: Sequence[str] = (),
    lineage: Sequence[Mapping[str, Any]] = (),
    objective_tag: str | None = "sft",
    own_family: str | None = None,
    is_reward_model: bool = False,
    pad_id: int | None = None,
) -> str:
    """Returns the card's Markdown.

    Args:
      config: The run's configuration.
      base: The base model's hub id, if it has one.
      results: Metrics for the table. Those that are None are left out.
      is_adapter: Whether the export is a PEFT adapter, and not a whole model.
      shows_merged: Whether the code loads `merged/`, since PEFT would load another base.
      is_chat: Whether the model expects its chat template.
      is_multimodal: Whether it loads with its vision tower.
      notes: Further paragraphs.
      lineage: The runs that led to it, oldest first.
      objective_tag: The hub's tag for the training method, or None if it has none.
      own_family: The `model_type`, if the user's own code defines the family.
      is_reward_model: Whether it scores texts, and does not write them.
      pad_id: The token that a reward model skips at the end of a text.
    """
    library = "peft" if is_adapter else "transformers"
    tags = ["easydel-like"]
    if objective_tag:
        tags.append(objective_tag)
    if config.adapter:
        tags.append("lora")
    task = "text-classification" if is_reward_model else "text-generation"
    metadata = {"library_name": library, "pipeline_tag": task, "tags": tags}
    if base:
        metadata["base_model"] = base
    kind = "A LoRA adapter for" if is_adapter else "A fine-tuned version of"
    origin = (
        _plain(public_name(config.base_model)) if config.base_model else "a model given in memory"
    )
    uses_peft = is_adapter and not shows_merged
    snippet = _snippet(is_adapter=uses_peft, is_chat=is_chat, is_multimodal=is_multimodal)
    if is_reward_model:
        snippet = SCORING_SNIPPET.format(
            library="peft" if uses_peft else "transformers",
            loader=f"Auto{'Peft' if uses_peft else ''}ModelForSequenceClassification",
            pad_id=pad_id,
            text=SCORED_CHAT if is_chat else SCORED_TEXT,
        )
    if shows_merged:
        snippet = snippet.replace("path/to/this/folder", "path/to/this/folder/merged")
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"{kind} {origin}, trained with easydel-like {__version__}.",
        *notes,
        *([OWN_FAMILY.format(_plain(own_family))] if own_family else []),
        snippet,
    ]
    # With no data, this is an adapter opened for export, and its training is unknown.
    if config.datasets:
        facts = _settings(config) | dict(results)
        rows = [
            f"| {name} | {_cell(value)} |" for name, value in facts.items() if value is not None
        ]
        parts.append("\n".join(["| Training | |", "|---|---|", *rows]))
    if lineage:
        heading = ["| Stage | Method | Started from | Data | Steps |", "|---|---|---|---|---|"]
        parts.append("\n".join([*heading, *map(_stage_row, lineage, range(1, len(lineage) + 1))]))
    return "\n\n".join(parts) + "\n"


def _stage_row(stage: Mapping[str, Any], number: int) -> str:
    method = ", ".join(filter(None, (stage.get("method"), stage.get("adapter"))))
    if teacher := stage.get("teacher_model"):
        method += f", from {teacher}"
    start = " with the adapter ".join(
        filter(None, map(stage.get, ("base_model", "lora_model_dir")))
    )
    data = ", ".join(entry["path"] or "in-memory data" for entry in stage.get("data", ()))
    cells = (number, method, start, data, stage["steps"])
    return f"| {' | '.join(_cell(cell or 'not recorded') for cell in cells)} |"


def _snippet(*, is_adapter: bool, is_chat: bool, is_multimodal: bool) -> str:
    prompt = CHAT_PROMPT if is_chat else TEXT_PROMPT
    if is_adapter and is_multimodal:
        imports = MULTIMODAL_ADAPTER_IMPORTS
        return SNIPPET.format(imports=imports, loading=MULTIMODAL_ADAPTER, prompt=prompt)
    if is_adapter:
        loader = "AutoPeftModelForCausalLM"
    else:
        loader = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    imports = f"from {'peft' if is_adapter else 'transformers'} import {loader}"
    loading = f"model = {loader}.from_pretrained(folder)"
    return SNIPPET.format(imports=imports, loading=loading, prompt=prompt)


def _settings(config: RunConfig) -> dict[str, object]:
    keys = ["sequence_len", "optimizer", "learning_rate", "lr_scheduler"]
    if config.adapter and not config.lora_model_dir:
        keys += ["lora_r", "lora_alpha"]
    values = config.model_dump(include=set(keys))
    sources = (
        public_name(spec.path) if spec.path else "in-memory data" for spec in config.datasets
    )
    return {"data": ", ".join(sources)} | {key: values[key] for key in keys}


def public_name(path: str) -> str:
    """Hides the folders of the machine that wrote the card, since a card gets published."""
    return os.path.basename(os.path.normpath(path)) if path.startswith(("/", "~")) else path


def _plain(text: str) -> str:
    """Returns one line of Markdown that shows the text as it is, whatever markup it holds."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    # An underscore inside a word is no markup.
    markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", printable)


def _cell(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else _plain(str(value))
