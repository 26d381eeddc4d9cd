"""Google-style docstrings and signatures, as Markdown."""

import dataclasses
import enum
import inspect
import re
import textwrap
from collections.abc import Callable

import jax.numpy as jnp

from easydel_like.compat.flags import is_unused
from easydel_like.reference import markdown

WIDTH = 100
HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n", re.MULTILINE)
LISTS = ("Args", "Attributes", "Raises")
OMITTED = "..."


def docstring(value: object) -> str:
    """Returns what an author wrote. A method may inherit it, as in `help()`, but a class not."""
    if not inspect.isclass(value):
        return inspect.getdoc(value) or ""
    text = inspect.cleandoc(value.__doc__ or "")
    # Python gives a dataclass or a named tuple its signature as a docstring.
    is_made_up = re.fullmatch(rf"{value.__name__}(\(.*\))?", text)
    return "" if is_made_up else text


def summary(value: object) -> str:
    """Returns a docstring's first paragraph."""
    return markdown.one_line(docstring(value).split("\n\n")[0])


def as_markdown(text: str) -> list[str]:
    """Returns a docstring as blocks of Markdown."""
    description, *sections = HEADING.split(text)
    blocks = [_paragraph(each) for each in description.strip().split("\n\n") if each]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if heading.startswith("Example"):
            blocks.append(markdown.fenced("pycon", body))
        elif heading == "Args":
            blocks.append(_bullets(body))
        elif heading in LISTS:
            blocks.append(f"{heading}:\n{_bullets(body)}")
        else:
            blocks.append(f"{heading}: {markdown.one_line(body)}")
    return blocks


def _paragraph(text: str) -> str:
    if text.startswith(" "):  # a formula, or code
        return markdown.fenced("text", textwrap.dedent(text))
    return text


def _bullets(body: str) -> str:
    bullets = []
    for item in re.split(r"\n(?=\S)", body):
        name, _, meaning = markdown.one_line(item).partition(": ")
        bullets.append(f"- `{name}`: {meaning}")
    return "\n".join(bullets)


def signature(name: str, function: Callable[..., object]) -> str:
    """Returns a call's parameters and defaults. Annotations are left to `help()`."""
    unused = _unused_fields(function)
    parameters = inspect.signature(function).parameters.values()
    parts = []
    is_keyword_only = False
    for parameter in parameters:
        if parameter.name in ("self", *unused) or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not is_keyword_only:
            parts.append("*")
        is_keyword_only |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        parts.append(_parameter(parameter))
    if unused:
        parts.append(OMITTED)
    return f"{name}({', '.join(parts)})"


def wrapped(call: str) -> str:
    return textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _unused_fields(value: object) -> list[str]:
    """Returns the fields that a front end takes only to note or to refuse them."""
    if not dataclasses.is_dataclass(value):
        return []
    return [field.name for field in dataclasses.fields(value) if is_unused(field)]


def _parameter(parameter: inspect.Parameter) -> str:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"*{parameter.name}"
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"**{parameter.name}"
    if parameter.default is parameter.empty:
        return parameter.name
    return f"{parameter.name}={_default(parameter.default)}"


def _default(value: object) -> str:
    if isinstance(value, enum.Enum):
        return _default(value.value)
    if isinstance(value, str):
        return f'"{value}"'
    if value is None or isinstance(value, bool | int | float):
        return str(value)
    if type(value) is tuple:
        items = ", ".join(map(_default, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    for name in ("float32", "bfloat16"):
        if value is getattr(jnp, name):
            return f"jnp.{name}"
    return OMITTED
