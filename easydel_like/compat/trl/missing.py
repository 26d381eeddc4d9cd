"""Refusing, with a remedy, the names that TRL has and this library has not."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, ClassVar, NoReturn

from easydel_core.errors import UserError, did_you_mean
from easydel_like.compat.hooks import hooks_with

PACKAGE = "easydel_like.trl"
EXPERIMENTAL = f"{PACKAGE}.experimental"
# A name that the package exports never gets here, so this may list one that it comes to have.
REMEDIES = {
    **hooks_with(
        "Pass the rows as they are. The trainer recognises their shape and applies the template.",
        """
        apply_chat_template maybe_apply_chat_template maybe_convert_to_chatml is_conversational
        is_conversational_from_value extract_prompt maybe_extract_prompt
        """,
    ),
    **hooks_with(
        "Pass the pairs to KTOTrainer, which splits them.",
        "unpair_preference_dataset maybe_unpair_preference_dataset",
    ),
    **hooks_with("Set packing=True in the config.", "pack_dataset ConstantLengthDataset"),
    **hooks_with(
        "Set chat_template_path in the config, to a template's file or to a model that has one.",
        "clone_chat_template setup_chat_format",
    ),
    **hooks_with(
        "Set assistant_only_loss=True, which needs no markers in the template.",
        "get_training_chat_template",
    ),
    **hooks_with(
        "Leave ref_model out, and the reference is the model as it starts.",
        "create_reference_model",
    ),
    **hooks_with("Set sharding_array in the config, to place the model.", "get_kbit_device_map"),
    **hooks_with(
        "Pass the base as a hub id or a folder, with peft_config and quantization_config.",
        "get_peft_model prepare_model_for_kbit_training",
    ),
    **hooks_with(
        "Set sample_prompts in the config, or call trainer.generate in a TrainerCallback.",
        "LogCompletionsCallback WeaveCallback",
    ),
    **hooks_with("The trainer shows its own progress, so leave it out.", "RichProgressCallback"),
    **hooks_with("Set the level of the logger named 'easydel_like'.", "init_zero_verbose"),
    **hooks_with("Pass the rows as they are, with their images.", "prepare_multimodal_messages"),
}


class MissingName(UserError, ImportError):
    """An import of a name that is not here."""


class MissingAttribute(UserError, AttributeError):
    """An attribute that is not here. `hasattr` still answers False."""


def refuse_name(module: str, name: str, frame: FrameType | None) -> NoReturn:
    """Does the work of a package's `__getattr__`.

    Args:
      module: The package that lacks the name.
      name: What was asked for.
      frame: That of `__getattr__`, to tell who asked. `from package import name` would drop an
        AttributeError's message, whereas `hasattr` and `pickle` can take no other error.
    """
    is_submodule = name.isidentifier() and importlib.util.find_spec(f"{module}.{name}")
    if name.startswith("_") or is_submodule:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    message = f"{module} has no {name}. {_remedy(name)}"
    caller = frame.f_back if frame else None
    is_import = caller is not None and "importlib._bootstrap" in caller.f_code.co_filename
    raise MissingName(message) if is_import else MissingAttribute(message)


def _homes() -> dict[str, str]:
    """Returns the module that exports each of the names that are here."""
    folders = importlib.import_module(EXPERIMENTAL).__path__
    modules = [f"{EXPERIMENTAL}.{found.name}" for found in pkgutil.iter_modules(folders)]
    return {
        name: module
        for module in (*modules, PACKAGE)
        for name in importlib.import_module(module).__all__
    }


def _remedy(name: str) -> str:
    homes = _homes()
    if name in homes:
        return f"Import it from {homes[name]}."
    if name in REMEDIES:
        return REMEDIES[name]
    trainers = sorted(each for each in homes if each.endswith("Trainer"))
    # Two methods' names differ by one letter, so a near one is no typing slip.
    if name.endswith(("Trainer", "Config")) or (name.isalpha() and name.islower()):
        return (
            f"The trainers here are {', '.join(trainers)}, each with its config. For another "
            "loss, write an easydel_like.TrainingObjective, as docs/guides/objectives.md shows."
        )
    if name.endswith("Callback"):
        return "Write it as a TrainerCallback of your own. docs/start/trl.md lists the events."
    return (
        did_you_mean(name, homes).strip()
        or "If it needs no torch model, import it from trl itself. docs/start/trl.md lists ours."
    )


class ExplainsMissing:
    """Gives a remedy for an attribute that the object of transformers, PEFT or accelerate has."""

    _remedy: ClassVar[str]
    _remedies: ClassVar[Mapping[str, str]] = {}  # where a name has a better one

    if not TYPE_CHECKING:  # or the type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)  # raises Python's own error
            remedy = self._remedies.get(name) or self._remedy
            raise MissingAttribute(f"{type(self).__name__} has no {name} here. {remedy}")
