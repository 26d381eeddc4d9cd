"""Imports a user's function by its name. For that moment, the working directory is on the path."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from easydel_core.errors import UserError, did_you_mean


def import_function(name: str, key: str) -> Callable[..., Any]:
    """Returns the function that `module.function` names. `key` is the setting that gave it."""
    module_name, _, attribute = name.rpartition(".")
    if not module_name:
        raise UserError(
            f"{key} has {name!r}. Name the function's module too, as in rewards.{name} for a file "
            "rewards.py in the working directory."
        )
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # the module's own code may raise anything
        raise UserError(
            f"{key} has {name!r}, but importing {module_name} raised {error!r}. It must be "
            f"installed, or be a working file in {folder}."
        ) from error
    finally:
        sys.path.remove(folder)
    function = getattr(module, attribute, None)
    if not callable(function):
        hint = did_you_mean(attribute, dir(module)) or " Add it, or name another."
        raise UserError(f"{key} has {name!r}, but {module_name} has no function {attribute}.{hint}")
    return function
