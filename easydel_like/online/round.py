"""A round: completions that were drawn together, with all that the loss needs of them."""

import base64
import json
import zlib
from typing import Any, NamedTuple, Self

from easydel_like.online.rows import Episode
from easydel_like.reporting.callback import Record


class Round(NamedTuple):
    episodes: list[Episode]
    metrics: Record
    shown: dict[str, Any] | None = None  # for the report

    def as_text(self) -> str:
        """Returns the round as a checkpoint's manifest holds it: JSON, compressed, in Base64."""
        content = {"episodes": [each._asdict() for each in self.episodes], "metrics": self.metrics}
        return base64.b64encode(zlib.compress(json.dumps(content).encode())).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        content = json.loads(zlib.decompress(base64.b64decode(text)))
        return cls([Episode(**each) for each in content["episodes"]], content["metrics"])
