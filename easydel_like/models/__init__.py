"""The one decoder, and the model families that configure it."""

from easydel_like.models import families  # noqa: F401 (registers them)
