"""A group as `preprocess` prints it, and as a `Learner` takes it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.example import IGNORED, WEIGHT, Example, ExampleGroup, images_of
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.pretokenized import pretokenized_example
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import as_row

SIDES = ("chosen", "rejected")
LABEL_TITLES = {0.0: ", undesirable", 1.0: ", desirable"}


def as_printed(group: ExampleGroup, with_weights: bool) -> dict[str, object]:
    """Returns a group's tokens, labels and extras. A pair's are under `chosen` and `rejected`."""

    def printed(example: Example) -> dict[str, object]:
        labels = np.where(example.supervised, example.input_ids, IGNORED)
        weights = {"weights": example.weights.tolist()} if with_weights else {}
        return {"input_ids": example.input_ids.tolist(), "labels": labels.tolist()} | weights

    each = list(map(printed, group.examples))
    return {**(each[0] if len(each) == 1 else dict(zip(SIDES, each, strict=True))), **group.extras}


def titled(group: ExampleGroup) -> list[tuple[str, Example]]:
    """Returns a group's examples, each with the end of its heading."""
    if len(group.examples) > 1:
        return [(f", {side}", each) for side, each in zip(SIDES, group.examples, strict=True)]
    return [(LABEL_TITLES.get(group.extras.get("label", -1), ""), group.examples[0])]


def is_printed(row: Row) -> bool:
    """Whether a row holds token ids, as `as_printed` gives them."""
    first = row.fields.get(SIDES[0], row.fields)
    return isinstance(first, Mapping) and "input_ids" in first


def from_printed(row: Row) -> ExampleGroup:
    """Returns the group of such a row. Each of its other columns must be a number."""
    is_pair = "input_ids" not in row.fields
    parts = [as_row(row.required(side), row.where) for side in SIDES] if is_pair else [row]
    examples = list(map(_example, parts))
    # What comes before any supervised token can be computed once for all that start with it.
    starts = [int(x.supervised.argmax()) for x in examples]
    common = common_prefix_length(examples[0].input_ids.tolist(), examples[-1].input_ids.tolist())
    shared = min(*starts, common)
    extras = row.fields.unused()
    for name, value in extras.items():
        if not isinstance(value, int | float) or not np.isfinite(value):
            raise row.error(
                f"{name} is {value!r:.60}. Beside the tokens, give only finite numbers."
            )
    return ExampleGroup([x._replace(prompt_length=shared) for x in examples], extras)


def _example(row: Row) -> Example:
    example = pretokenized_example(row, train_on_inputs=False).cut(0)
    example = example._replace(images=images_of(row.fields["input_ids"])).with_unscored_images()
    if not len(example.input_ids):
        raise row.error("input_ids is empty. Give at least one token.")
    given: Any = row.use("weights")
    if given is None:
        return example
    try:
        weights = np.asarray(given, np.float32)
    except (TypeError, ValueError):
        weights = np.zeros(0, np.float32)
    if weights.shape != example.input_ids.shape or not np.isfinite(weights).all():
        raise UserError(
            f"{row.where}: weights is {given!r:.60}. Expected a finite number for each of its "
            f"{len(example.input_ids)} tokens."
        )
    return example._replace(per_token={WEIGHT: weights})
