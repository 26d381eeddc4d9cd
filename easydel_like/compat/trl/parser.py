"""TRL's `TrlParser`. It is imported at its first use, since it loads transformers."""

import argparse
import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import HfArgumentParser

from easydel_core.errors import UserError, did_you_mean
from easydel_like.config.refusals import Refusals
from easydel_like.config.yaml_file import read_yaml
from easydel_like.console import log


class TrlParser(HfArgumentParser):
    """Fills dataclasses from the command line, and from the YAML file that `--config` names.

    It is transformers' `HfArgumentParser`, and has that class's methods too.

    Args:
      dataclass_types: A dataclass, or several. Each field becomes a flag.
      **keywords: Those of `argparse.ArgumentParser`.

    Example:
      >>> parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
      >>> script_args, args, model_args = parser.parse_args_and_config()
    """

    def __init__(
        self, dataclass_types: type | Iterable[type] | None = None, **keywords: Any
    ) -> None:
        kinds = [dataclass_types] if isinstance(dataclass_types, type) else dataclass_types or ()
        kinds = list(kinds)
        for kind in kinds:
            if any(field.name == "config" for field in dataclasses.fields(kind)):
                raise UserError(
                    f"{kind.__name__} has a field named config, but --config names the YAML file. "
                    "Rename the field."
                )
        super().__init__(kinds, **keywords)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Reads the flags and the `--config` file. A flag overrules the file.

        The file's `env` block sets environment variables.

        Args:
          args: The command line's words. By default they are the process's.
          return_remaining_strings: Whether to return the unknown settings too, as a list of words.
          fail_with_unknown_args: Whether an unknown key in the file is an error, and not only a
            warning. An unknown flag always is.
          separate_remaining_strings: Whether to return two lists: the file's, then the flags'.

        Returns:
          An instance of each dataclass, in their order.
        """
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config")
        found, words = finder.parse_known_args(None if args is None else list(args))
        unknown_keys = []
        if found.config is not None:
            keys = read_yaml(found.config)
            _set_environment(keys.pop("env", None) or {}, found.config)
            unknown_keys = self.set_defaults_with_config(**{str(key): keys[key] for key in keys})
        *parsed, unknown_words = self.parse_args_into_dataclasses(
            words, return_remaining_strings=True
        )
        if return_remaining_strings and separate_remaining_strings:
            return *parsed, unknown_keys, unknown_words
        if return_remaining_strings:
            return *parsed, unknown_keys + unknown_words

        refusals = Refusals()
        for key in unknown_keys[::2]:
            name = key.removeprefix("--")
            if fail_with_unknown_args:
                refusals.add(f"{found.config} has the unknown key {name!r}.{self._hint(name)}")
            else:
                log.warning(
                    "%s: the unknown key %r is unused.%s", found.config, name, self._hint(name)
                )
        for word in [word for word in unknown_words if word.startswith("-")] or unknown_words:
            name, _, _ = word.partition("=")
            refusals.add(f"Unknown argument {name}.{self._hint(name.lstrip('-'))}")
        refusals.raise_all()
        return tuple(parsed)

    def set_defaults_with_config(self, **keys: Any) -> list[str]:
        """Makes these values the defaults of their flags, in subparsers too.

        Returns:
          The keys that no flag has, as words of a command line.
        """
        unknown = dict(keys)
        for action in _actions_of(self):
            if action.dest in keys:
                action.default = keys[action.dest]
                action.required = False
                unknown.pop(action.dest, None)
        return [word for key, value in unknown.items() for word in (f"--{key}", str(value))]

    def _hint(self, name: str) -> str:
        known = {action.dest for action in _actions_of(self)}
        return did_you_mean(name.replace("-", "_"), known) or " --help lists the settings."


def _actions_of(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:  # argparse has no public list of them
        if action.nargs == argparse.PARSER and isinstance(action.choices, dict):
            for subparser in action.choices.values():
                yield from _actions_of(subparser)
        else:
            yield action


def _set_environment(variables: object, source: str) -> None:
    if not isinstance(variables, dict):
        raise UserError(f"env in {source} is {variables!r:.60}: expected lines of `NAME: value`.")
    os.environ.update({str(name): str(value) for name, value in variables.items()})
