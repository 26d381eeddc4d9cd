"""Dataclass fields that transformers' `HfArgumentParser` can turn into flags.

It converts a flag's text by calling the field's type, which fails for a dict or a union. But it
hands a field's metadata to argparse, so a field can bring its own way to be read. A union of three
types must have `str` second, or the parser fails before that.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config.yaml_file import parse_yaml

UNUSED = {"help": argparse.SUPPRESS}  # marks a field that is only noted or refused, and hides it


class _AnyValue(argparse.Action):
    """Reads YAML, and so JSON too. A bare flag is True, and several values are a list."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        help_text = options.get("help")
        super().__init__(option_strings, dest, "*", default=options["default"], help=help_text)

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        texts: Any,
        option_string: str | None = None,
    ) -> None:
        try:
            values = [parse_yaml(text, "the value") for text in texts] or [True]
        except UserError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


def flag(default: object = None) -> Any:
    """Returns a field for a dict, a union of types, or a switch that is None by default."""
    return dataclasses.field(default=default, metadata={"action": _AnyValue, "default": default})


def unused_field(default: object) -> tuple[type, Any]:
    """Returns the type and the field of a setting that is only noted or refused."""
    if default is True:  # the parser adds `--no_NAME` for these, with an action of its own
        return bool, dataclasses.field(default=True, repr=False, metadata=UNUSED)
    metadata = UNUSED | flag(default).metadata
    return object, dataclasses.field(default=default, repr=False, metadata=metadata)


def is_unused(field: dataclasses.Field[Any]) -> bool:
    return UNUSED.items() <= field.metadata.items()
