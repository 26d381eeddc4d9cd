"""Data as users bring it in, and batches of tokens out.

A source gives rows (`reading`). Each row becomes a draft, which is text with the spans to supervise
(`shapes`, and `chat` for conversations). Drafts are tokenised (`encoding`), made to fit (`fitting`)
and stored (`store`) as examples, which `batches` lays out in rows. `prepare` runs all but the last.
"""

from easydel_like.data.batches import IGNORED, Batch, Batches
from easydel_like.data.chat.prompts import encode_prompt
from easydel_like.data.counts import Counts
from easydel_like.data.display import preview
from easydel_like.data.examples import Example, Examples
from easydel_like.data.groups import Group
from easydel_like.data.preparation import PreparedData, prepare
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import read_rows
from easydel_like.data.tokenizer import MissingTokenizer, Tokenizer, load_tokenizer

__all__ = [
    "CHAT_COLUMNS",
    "IGNORED",
    "Batch",
    "Batches",
    "Counts",
    "Example",
    "Examples",
    "Group",
    "MissingTokenizer",
    "PreparedData",
    "Row",
    "Tokenizer",
    "encode_prompt",
    "load_tokenizer",
    "prepare",
    "preview",
    "read_rows",
]
