"""A round: completions that were drawn together, with all that the loss needs of them."""

import base64
import dataclasses
import json
import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from easydel_like.data import Example, ExampleGroup
from easydel_like.data.images.imager import Imager
from easydel_like.data.images.stored import as_json, from_json
from easydel_like.objectives.ratios import OLD_LOG_PROB
from easydel_like.reporting.callback import Record


class Round(NamedTuple):
    episodes: list[ExampleGroup]  # each is a prompt with one completion
    metrics: Record
    shown: dict[str, Any] | None = None  # for the report
    rewards: np.ndarray | None = None  # [prompts, samples], for an evaluation's interval

    def as_text(self) -> str:
        """Returns the round as a checkpoint's manifest holds it: JSON, compressed, in Base64."""
        content = {"episodes": list(map(_stored, self.episodes)), "metrics": self.metrics}
        return base64.b64encode(zlib.compress(json.dumps(content).encode())).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        content = json.loads(zlib.decompress(base64.b64decode(text)))
        return cls(list(map(_restored, content["episodes"])), content["metrics"])


def _stored(episode: ExampleGroup) -> dict[str, Any]:
    """Returns an episode under the names that docs/reference/formats.md gives."""
    [example] = episode.examples
    completion = slice(len(example.prompt), None)
    old = example.per_token.get(OLD_LOG_PROB)
    of_images: dict[str, Any] = {}
    if example.images:
        imager = dataclasses.asdict(example.images[0].imager)
        of_images = {"images": as_json(example.images), "imager": imager}
    return of_images | {
        "prompt": example.prompt.tolist(),
        "completion": example.input_ids[completion].tolist(),
        "supervised": example.supervised[completion].tolist(),
        "numbers": episode.extras,
        "old_log_probs": None if old is None else old[completion].tolist(),
    }


def _restored(stored: dict[str, Any]) -> ExampleGroup:
    example = Example.of_answer(stored["prompt"], stored["completion"])
    example.supervised[len(example.prompt) :] = stored["supervised"]
    if "images" in stored:
        images = from_json(stored["images"], Imager.from_json(stored["imager"]))
        example = example._replace(images=images)
    if stored["old_log_probs"] is not None:
        old = np.pad(stored["old_log_probs"], (len(example.prompt), 0))
        example = example._replace(per_token={OLD_LOG_PROB: old})
    return ExampleGroup([example], stored["numbers"])
