"""Gives a chat template a fixed date, where transformers would give it the clock's."""

from datetime import date

from easydel_like.data.tokenizer import Tokenizer

CLOCK = "strftime_now"
# Only plain data reaches a template, so the function is redefined in Jinja, before the template.
FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in date_fields %}{% set out.text = out.text.replace(code, value) %}"
    "{% endfor %}{{ out.text }}{% endmacro %}\n"
)
CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"]


def writes_date(tokenizer: Tokenizer | None) -> bool:
    """Whether the tokenizer's chat template can write today's date."""
    return tokenizer is not None and CLOCK in str(tokenizer.chat_template)


def date_variables(today: date) -> dict[str, object]:
    """Returns the variables from which `FIXED_CLOCK` writes a day."""
    return {"date_fields": [[code, today.strftime(code)] for code in CODES]}
