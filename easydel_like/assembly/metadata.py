"""`easydel_like.json`: what an export says of its model beyond the standard files."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from easydel_core.errors import UserError
from easydel_like.hub.export_files import METADATA_FILE
from easydel_like.hub.files import ModelFiles

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class ExportMetadata:
    """The file's fields. docs/reference/formats.md says what each holds."""

    chat: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    token_ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reference: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    step: int | None = None
    base_checksums: Mapping[str, int] | None = None
    lineage: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def parse(cls, fields: Mapping[str, Any], origin: object) -> Self:
        if fields.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{origin} was written by a newer release. Upgrade easydel-like.")
        known = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: fields[name] for name in known if name in fields})

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        """Reads a folder's file. A model from elsewhere has none, and gets the defaults."""
        return cls.parse(files.json(METADATA_FILE, optional=True), files.name)

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | dataclasses.asdict(self)
