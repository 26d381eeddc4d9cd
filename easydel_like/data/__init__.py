"""Data as users bring it in, and groups of examples out. Nothing here knows a method.

A source gives rows (`reading`). A method says what a row holds (`groups`), and that becomes drafts:
text with the spans to supervise (`drafting`, and `chat` for conversations). Drafts are tokenised
(`encoding`), made to fit (`fitting`) and stored (`store`). `prepare` runs all of it.
"""

from easydel_like.data.chat.prompts import encode_prompt
from easydel_like.data.counts import Counts
from easydel_like.data.display import preview
from easydel_like.data.example import IGNORED, Example, ExampleGroup, GroupLayout, PromptRow
from easydel_like.data.examples import Examples
from easydel_like.data.groups import Group
from easydel_like.data.preparation import PreparedData, prepare
from easydel_like.data.reading.columns import CHAT_COLUMNS
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import read_rows
from easydel_like.data.tokenizer import MissingTokenizer, Tokenizer, load_tokenizer

__all__ = [
    "CHAT_COLUMNS",
    "IGNORED",
    "Counts",
    "Example",
    "ExampleGroup",
    "Examples",
    "Group",
    "GroupLayout",
    "MissingTokenizer",
    "PreparedData",
    "PromptRow",
    "Row",
    "Tokenizer",
    "encode_prompt",
    "load_tokenizer",
    "prepare",
    "preview",
    "read_rows",
]
