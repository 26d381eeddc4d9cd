"""The arguments that TRL's scripts share, and the adapter and quantisation that they describe."""

import dataclasses
import re
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import CheckedKeywords, Keys, changed
from easydel_like.compat.trl.arguments import LoraConfig
from easydel_like.console import note_no_effect

BITSANDBYTES = ("bnb_4bit_quant_type", "use_bnb_nested_quant", "bnb_4bit_quant_storage")


@dataclasses.dataclass
class ScriptArguments(CheckedKeywords):
    """The data set of a script, which the script itself loads.

    Args:
      dataset_name: A hub id or a folder.
      dataset_config: The name of its configuration.
      dataset_train_split: The split to train on.
      dataset_test_split: The split to evaluate on.
      dataset_streaming: Whether to load it as a stream.
      ignore_bias_buffers: It has no effect.

    Example:
      >>> ScriptArguments(dataset_name="my-data", dataset_test_split="validation")
    """

    dataset_name: str | None = None
    dataset_config: str | None = None
    dataset_train_split: str = "train"
    dataset_test_split: str = "test"
    dataset_streaming: bool = False
    ignore_bias_buffers: bool = False

    def __post_init__(self) -> None:
        note_no_effect(changed(self, "ignore_bias_buffers"))
        self.ignore_bias_buffers = False  # or the script would look for torch's buffers


@dataclasses.dataclass
class ModelConfig(CheckedKeywords):
    """The model of a script, with its adapter and quantisation. The defaults are TRL's.

    `get_peft_config` reads the fields of the adapter, which mean what `LoraConfig`'s do.

    Args:
      model_name_or_path: A hub id or a folder.
      model_revision: The hub branch, tag or commit.
      dtype: "bfloat16" and "float16" compute in bfloat16. Otherwise the trainer's `bf16` decides.
      attn_implementation: It has no effect. The trainer's `attn_mechanism` chooses the kernel.
      use_peft: Whether to train an adapter, and not every weight.
      load_in_8bit: Whether to hold the frozen weights in 8 bits.
      load_in_4bit: Whether to hold them in 4 bits. The `bnb` fields have no effect.

    Example:
      >>> model_args = ModelConfig("my-model", use_peft=True, lora_target_modules="all-linear")
    """

    model_name_or_path: str | None = None
    model_revision: str | None = None
    dtype: str | None = "float32"
    attn_implementation: str | None = None
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.05
    lora_target_modules: list[str] | None = None
    lora_target_parameters: list[str] | None = None
    lora_modules_to_save: list[str] | None = None
    lora_task_type: str = "CAUSAL_LM"
    use_rslora: bool = False
    use_dora: bool = False
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    bnb_4bit_quant_type: str = "nf4"
    use_bnb_nested_quant: bool = False
    bnb_4bit_quant_storage: str | None = None

    def __post_init__(self) -> None:
        if self.load_in_4bit and self.load_in_8bit:
            raise UserError("load_in_4bit and load_in_8bit are both set. Keep one.")
        # To PEFT, a list holds names, and one text is "all-linear" or a regular expression.
        targets: Any = self.lora_target_modules  # the field's type is that of its flag
        match targets:
            case str(target) | [str(target)]:
                targets = [target] if re.fullmatch(r"[\w.]+", target) else target
        self.lora_target_modules = targets


def get_peft_config(model_args: ModelConfig) -> LoraConfig | None:
    """Makes the `peft_config` of a trainer.

    Args:
      model_args: A `ModelConfig`.

    Returns:
      The adapter's settings, or None without `use_peft`.

    Example:
      >>> get_peft_config(ModelConfig(use_peft=True, lora_r=8)).r
      8
    """
    if not model_args.use_peft:
        names = [field.name for field in dataclasses.fields(ModelConfig)]
        of_adapter = [name for name in names if "lora" in name or name == "use_dora"]
        note_no_effect(f"{name} (use_peft is off)" for name in changed(model_args, *of_adapter))
        return None
    parameters = model_args.lora_target_parameters
    return LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=model_args.lora_target_modules,
        target_parameters=[parameters] if isinstance(parameters, str) else parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> Keys | None:
    """Makes the `quantization_config` of a trainer.

    Args:
      model_args: A `ModelConfig`.

    Returns:
      A dict that sets `load_in_4bit` or `load_in_8bit`, or None if neither is asked for.

    Example:
      >>> get_quantization_config(ModelConfig(load_in_4bit=True))
      {'load_in_4bit': True}
    """
    note_no_effect(changed(model_args, *BITSANDBYTES))
    return dict.fromkeys(changed(model_args, "load_in_4bit", "load_in_8bit"), True) or None
