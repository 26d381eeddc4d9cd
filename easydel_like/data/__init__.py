"""Data as users bring it in, batches of tokens out: sources → rows → drafts → examples → batches."""

from easydel_like.data.batches import IGNORED, Batch, Batches
from easydel_like.data.counts import Counts
from easydel_like.data.display import preview
from easydel_like.data.examples import Example, Examples
from easydel_like.data.groups import Group
from easydel_like.data.preparation import PreparedData, prepare
from easydel_like.data.prompts import encode_prompt
from easydel_like.data.row import Row
from easydel_like.data.sources import read_rows
from easydel_like.data.tokenizer import MissingTokenizer, load_tokenizer

__all__ = [
    "IGNORED", "Batch", "Batches", "Counts", "Example", "Examples", "Group",
    "MissingTokenizer", "PreparedData", "Row",
    "encode_prompt", "load_tokenizer", "prepare", "preview", "read_rows",
]  # fmt: skip
