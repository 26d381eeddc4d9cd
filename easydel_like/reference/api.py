"""docs/api.md: every public name, from its signature and its docstring."""

import enum
import importlib
import inspect
from typing import Any, NamedTuple

from pydantic import BaseModel

from easydel_like.compat.trl.sft import SFTTrainer
from easydel_like.compat.trl.trainer import BaseTrainer
from easydel_like.models.config import PretrainedConfig
from easydel_like.reference import docstrings, markdown

MODULES = (
    "easydel_like",
    "easydel_like.trl",
    "easydel_like.trl.experimental.orpo",
    "easydel_like.trl.experimental.cpo",
    "easydel_like.trl.experimental.gkd",
    "easydel_core",
)
INTRODUCTION = """\
These are all the public names. A name is imported from `easydel_like` unless its section says
otherwise. `help()` also shows each argument's type, and more about each method."""


class PublicName(NamedTuple):
    """A name in the `__all__` of one of the modules."""

    module: str
    name: str
    value: Any


class Topic(NamedTuple):
    """A section of the page."""

    title: str
    introduction: str
    packages: tuple[str, ...]  # its names are those defined here; the longest match wins
    first: tuple[str, ...] = ()  # the names that open it; the rest are in alphabetical order


TOPICS = (
    Topic(
        "Train and evaluate",
        "",
        ("easydel_like.training", "easydel_like.config"),
        ("train", "evaluate", "Trainer", "TrainResult", "load_config"),
    ),
    Topic(
        "Plan, generate and export",
        "",
        (
            "easydel_like.api",
            "easydel_like.planning",
            "easydel_like.runtime",
            "easydel_like.sampling",
        ),
        ("plan", "Plan", "Plans", "generate", "load_model", "LoadedModel", "export", "upload"),
    ),
    Topic("Watch a run", "", ("easydel_like.reporting",), ("report",)),
    Topic(
        "Write an objective",
        "",
        ("easydel_like.objectives", "easydel_like.data"),
        ("TrainingObjective",),
    ),
    Topic(
        "Use or add a model",
        "",
        ("easydel_like.models",),
        ("LanguageModel", "PretrainedConfig", "register_family", "Architecture"),
    ),
    Topic("Handle errors", "", ("easydel_like.errors", "easydel_core.errors"), ("UserError",)),
    Topic(
        "Run a TRL script",
        "These are in `easydel_like.trl`. [trl.md](trl.md) says what differs from TRL.",
        ("easydel_like.compat.trl",),
        ("SFTTrainer", "SFTConfig", "LoraConfig"),
    ),
    Topic(
        "Run an EasyDeL script",
        "[easydel.md](easydel.md) says what differs from EasyDeL.",
        ("easydel_like.compat.easydel",),
        ("AutoEasyDelModelForCausalLM", "TrainArguments", "SFTTrainer"),
    ),
    Topic(
        "Build a training loop of your own",
        "These are in `easydel_core`, which holds the numerics and knows nothing of runs or files.",
        ("easydel_core",),
    ),
)


def public_names() -> list[PublicName]:
    """Returns each public object once, under the first module that exports it."""
    found: dict[int, PublicName] = {}
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            found.setdefault(id(value), PublicName(module.__name__, name, value))
    return list(found.values())


def members(cls: type) -> dict[str, Any]:
    """Returns the public methods and properties that a class itself defines, in their order.

    Those of TRL's trainers are listed once, under `SFTTrainer`.
    """
    found = {}
    inherited = vars(BaseTrainer) if cls is SFTTrainer else {}
    for name, member in {**inherited, **vars(cls)}.items():
        function = getattr(member, "fget", None) or getattr(member, "func", None) or member
        is_ours = getattr(function, "__module__", "").startswith("easydel")
        if is_ours and inspect.isroutine(function) and not name.startswith("_"):
            found[name] = getattr(cls, name)
    return found


def page() -> str:
    by_topic: dict[Topic, list[PublicName]] = {topic: [] for topic in TOPICS}
    for public in public_names():
        by_topic[_topic_of(public)].append(public)
    contents = [f"- [{topic.title}](#{_anchor(topic.title)})" for topic in TOPICS]
    blocks = [INTRODUCTION, "\n".join(contents)]
    for topic, names in by_topic.items():
        blocks += _section(topic, names)
    return markdown.document("Python API", blocks)


def _anchor(title: str) -> str:
    return title.lower().replace(",", "").replace(" ", "-")


def _topic_of(public: PublicName) -> Topic:
    topics = {package: topic for topic in TOPICS for package in topic.packages}
    package = public.value.__module__
    while package and package not in topics:
        package, _, _ = package.rpartition(".")
    if not package:
        raise LookupError(f"Add {public.value.__module__} to a topic, for {public.name}.")
    return topics[package]


def _section(topic: Topic, names: list[PublicName]) -> list[str]:
    rank = {name: place for place, name in enumerate(topic.first)}
    names = sorted(names, key=lambda each: (rank.get(each.name, len(rank)), each.name.lower()))
    blocks = [f"## {topic.title}"]
    if topic.introduction:
        blocks.append(topic.introduction)
    families = []
    for public in names:
        if _is_family(public.value):
            families.append(f"- `{public.name}`: {docstrings.summary(public.value)}")
        else:
            blocks += _entry(public)
    if families:
        blocks += ["### Families", "Each is a `PretrainedConfig`.", "\n".join(families)]
    return blocks


def _is_family(value: object) -> bool:
    return inspect.isclass(value) and PretrainedConfig in value.__mro__[1:]


def _entry(public: PublicName) -> list[str]:
    blocks = [f"### `{public.name}`"]
    if _shows_signature(public.value):
        call = docstrings.signature(public.name, public.value)
        blocks.append(markdown.fenced("py", docstrings.wrapped(call)))
    blocks += docstrings.as_markdown(docstrings.docstring(public.value))
    if isinstance(public.value, enum.EnumType):
        blocks.append("Members: " + ", ".join(f"`{name}`" for name in public.value.__members__))
    elif inspect.isclass(public.value) and (found := members(public.value)):
        rows = [[_call(name, member), docstrings.summary(member)] for name, member in found.items()]
        blocks.append(markdown.table(["Member", "Meaning"], rows))
    return blocks


def _shows_signature(value: object) -> bool:
    """Returns whether it is a function, or a class that users make with arguments of its own."""
    if not inspect.isclass(value):
        return True
    if issubclass(value, enum.Enum | Exception | BaseModel | dict):
        return False
    if getattr(value, "_is_protocol", False):
        return False
    return bool(inspect.signature(value).parameters)


def _call(name: str, member: Any) -> str:
    return f"`{docstrings.signature(name, member)}`" if callable(member) else f"`{name}`"
