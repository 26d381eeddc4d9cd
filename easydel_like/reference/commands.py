"""docs/commands.md: every command with its arguments and flags, from typer."""

import inspect
import re
import typing

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from easydel_like.cli.commands import app
from easydel_like.reference import markdown

INTRODUCTION = """\
Run a command as `easydel-like COMMAND`, or as `python -m easydel_like COMMAND`. Each takes
`--help`, and `easydel-like --version` prints the version.

Where a command shows `[--KEY VALUE]...`, it takes [keys of the configuration](configuration.md) as
flags, such as `--learning-rate 1e-4`. A value is read as YAML, and a flag with no value is true.

A mistake in a setting or an input exits with 2 and a message that names the remedy. A run that
diverges, or that cannot read or write its files, exits with 1."""


def page() -> str:
    group = typer.main.get_command(app)
    assert isinstance(group, TyperGroup)
    blocks = [INTRODUCTION]
    for name, command in group.commands.items():
        assert isinstance(command, TyperCommand)
        blocks += _section(name, command)
    return markdown.document("Commands", blocks)


def _section(name: str, command: TyperCommand) -> list[str]:
    parameters = [each for each in command.params if isinstance(each, TyperArgument | TyperOption)]
    usage = ["easydel-like", name, *map(_usage, parameters)]
    if command.context_settings.get("allow_extra_args"):
        usage.append("[--KEY VALUE]...")
    description = inspect.cleandoc(command.help or "")
    rows = [[f"`{_spelling(each)}`", _meaning(command, each)] for each in parameters]
    return [
        f"## {name}",
        re.sub(r"--[a-z-]+( \S*[^\s.,])?", r"`\g<0>`", description),  # flags are set as code
        markdown.fenced("text", " ".join(filter(None, usage))),
        markdown.table(["Argument", "Meaning"], rows),
    ]


def _usage(parameter: TyperArgument | TyperOption) -> str:
    """Returns a parameter's part of the usage line, which has no optional flags."""
    if isinstance(parameter, TyperArgument) or parameter.required:
        return _spelling(parameter)
    return ""


def _spelling(parameter: TyperArgument | TyperOption) -> str:
    if isinstance(parameter, TyperArgument):
        return parameter.metavar or str(parameter.name).upper()
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    return f"{flags} {parameter.metavar or 'VALUE'}"


def _meaning(command: TyperCommand, parameter: TyperArgument | TyperOption) -> str:
    # An old typer under a new click loses an argument's help, so it is read where it is declared.
    assert command.callback is not None
    annotation = inspect.signature(command.callback).parameters[str(parameter.name)].annotation
    _, declaration = typing.get_args(annotation)
    meaning = declaration.help or ""
    if type(parameter.default) in (int, float, str):
        meaning += f" The default is {parameter.default}."
    return meaning
