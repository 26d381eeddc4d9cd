"""One entry of `datasets` while it is read: its keys, its tokenizer, and what has been found."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.draft import Draft
from easydel_like.data.findings import Findings, holds_something
from easydel_like.data.images.imager import imager_of
from easydel_like.data.images.marks import expanded
from easydel_like.data.images.parts import has_image_column
from easydel_like.data.reading.columns import CHAT_KEYS
from easydel_like.data.reading.row import Row, folded
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.data.vocabulary import Vocabulary

COLUMN_HINTS = {
    "label": " (rows are trained as good examples, whatever their label; see rl: kto)",
    "rejected": " (to train on pairs, set rl: dpo)",
    "weight": " (to weight the loss by it, set field_weight: weight)",
    "images": " (only text is trained)",
}
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios", "pixel_values")
MEDIA_NOTE = "media"  # it is an error for a multimodal model, and is not shown otherwise
TEXT_KEYS = ("field", "split_long_text", "append_eos")
PAIR_KEYS = ("field_chosen", "field_rejected")
LABEL_KEYS = ("train_on_inputs", "response_template", "field_weight")
# The keys of an entry that only some rows have a use for.
ROW_KEYS = (*CHAT_KEYS, *TEXT_KEYS, *PAIR_KEYS, *LABEL_KEYS, "memmap_dtype", "label_mask_paths")


class Entry:
    """What every step of reading an entry shares.

    Attributes:
      keys_used: Those of `ROW_KEYS` that some row has had a use for.
    """

    def __init__(self, spec: DatasetSpec, config: RunConfig, tokenizer: Tokenizer | None) -> None:
        self.spec = spec
        self.config = config
        self.vocabulary = Vocabulary(spec, config, tokenizer)
        self.imager = imager_of(tokenizer)
        self.findings = Findings()
        self.keys_used: set[str] = set()
        self._first_special_token: str | None = None

    @cached_property
    def chat_reader(self) -> ChatReader:
        return ChatReader(self.spec, self.config.data_version, self.imager is not None)

    def with_images(self, drafts: list[Draft], images: Sequence[Any]) -> list[Draft]:
        """Expands the marks in the drafts of a chat that has these images."""
        if not images or self.imager is None:
            return drafts
        pieces = [draft.pieces[0] for draft in drafts]
        pairs = zip(drafts, expanded(pieces, images, self.imager, drafts[0].where), strict=True)
        return [draft._replace(pieces=[piece], images=own) for draft, (piece, own) in pairs]

    def has_images(self, row: Row) -> bool:
        """Whether a row has a column of images that the model can read. It is then a chat."""
        return self.imager is not None and has_image_column(row)

    def unused_keys(self) -> list[str]:
        """Returns the keys that the entry sets, and that its rows had no use for."""
        return [key for key in self.spec.changed(*ROW_KEYS) if key not in self.keys_used]

    def report_columns(self, unused: dict[str, Any], where: str) -> None:
        """Records the columns of a row that hold something and are not trained."""
        for name, value in unused.items():
            if holds_something(value):
                hint = COLUMN_HINTS.get(folded(name), "")
                self.findings.left_out(f"the column {name!r:.60}{hint}", where)
                if str(name).lower() in MEDIA_COLUMNS:
                    self.findings.note(MEDIA_NOTE, f"{where} has the column {name!r}")

    def check_special_tokens(self, read: Draft | Chat, where: str) -> None:
        """Records a special token that a row's text spells out."""
        if isinstance(read, Chat):
            texts = [message["content"] for message in read.messages]
            texts += [str(message.get("reasoning_content", "")) for message in read.messages]
            token = self.vocabulary.special_token_in("\n".join(texts))
        elif read.framed and read.pieces:  # segments are meant to hold them
            token = self.vocabulary.stray_token_in("".join(piece.text for piece in read.pieces))
        else:
            return
        if token:
            self._first_special_token = self._first_special_token or token
            what = (
                f"text holds a special token such as {self._first_special_token!r}, which is read "
                "as that token and not as text"
            )
            self.findings.doubt(what, where)
