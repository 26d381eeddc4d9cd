"""Finds out whether data has images, without tokenising it."""

import contextlib
import itertools
from collections.abc import Sequence

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.console import silenced
from easydel_like.data.images.parts import has_image_column, is_image_part
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import TRAINING_SPLITS, open_source


def has_images(row: Row) -> bool:
    """Whether a row has a column of images, or a message with one among its parts."""
    lists = (column for column in row.fields.values() if isinstance(column, list))
    contents = (x.get("content") for column in lists for x in column if isinstance(x, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return has_image_column(row) or any(map(is_image_part, parts))


def shows_images(
    spec: DatasetSpec, rows: int | None = None, splits: Sequence[str] = TRAINING_SPLITS
) -> bool:
    """Looks at an entry's first rows, or else all, if they are at hand and can be read twice."""
    with contextlib.suppress(UserError, OSError), silenced():
        source = open_source(spec, splits)
        if not source.is_read_once:
            return any(map(has_images, itertools.islice(source.rows(), rows)))
    return False
