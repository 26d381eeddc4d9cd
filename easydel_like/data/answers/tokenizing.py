"""The pass over a data set whose rows hold a prompt and its answers."""

import array
import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.answers.drafting import AnswerWriter
from easydel_like.data.answers.fitting import Answered, AnswerFitter, Fitted
from easydel_like.data.answers.layout import layout_of
from easydel_like.data.answers.reading import AnswerReader, with_usual_columns
from easydel_like.data.draft import Draft, DraftGroup
from easydel_like.data.examples import Example, GroupTable
from easydel_like.data.groups import GroupLayout
from easydel_like.data.reading.columns import CHAT_KEYS
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import Source
from easydel_like.data.tokenizer import Tokenizer, framing, scoring_pad_id
from easydel_like.data.tokenizing import TokenizingPass

REFUSED_KEYS = ("formatting_func", "response_template", "field_weight")
# Keys that choose what supervised fine-tuning trains, or that only plain text reads.
UNUSED_KEYS = (
    "train_on_inputs",
    "roles_to_train",
    "train_on_eos",
    "train_on_eot",
    "field",
    "split_long_text",
    "memmap_dtype",
    "label_mask_paths",
)


class AnswerPass(TokenizingPass):
    """Tokenises a prompt with each of its answers. All that follows the prompt is scored."""

    def __init__(
        self,
        spec: DatasetSpec,
        source: Source,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        rows_needed: int | None,
    ) -> None:
        if refused := spec.changed(*REFUSED_KEYS):
            raise UserError(
                f"{refused[0]} does not go with rows of a prompt and its answers. Make the rows "
                "beforehand, with the columns that docs/preferences.md names."
            )
        super().__init__(
            spec, source, config, tokenizer, vocab_size=vocab_size, rows_needed=rows_needed
        )
        self._spec = spec
        self._reader = AnswerReader(
            spec,
            config,
            self._findings,
            has_template=bool(self._vocabulary.tokenizer.chat_template),
        )
        self._writer = AnswerWriter(
            spec, self._vocabulary, self._drafter, self._findings, config.data_version
        )
        pad_id = scoring_pad_id(self._vocabulary.tokenizer)
        self._answer_fitter = AnswerFitter(config, pad_id, self._counts, self._notes)
        self._prompt_lengths = array.array("i")
        self._has_chats = False

    @property
    def _layout(self) -> GroupLayout:
        return layout_of(self._config.method)

    def group_table(self) -> GroupTable | None:
        table = super().group_table()
        return table and table._replace(prompt_lengths=np.array(self._prompt_lengths, np.int32))

    def _unused_keys(self) -> list[str]:
        of_other_shape = ("append_eos",) if self._has_chats else CHAT_KEYS
        return self._spec.changed(*dict.fromkeys([*UNUSED_KEYS, *of_other_shape]))

    def _groups_of(self, row: Row) -> Iterator[DraftGroup]:
        row = with_usual_columns(row)
        exchange = self._reader.read(row)
        pieces = self._writer.pieces(exchange, row)
        self._drafter.report_columns(row.fields.unused(), row.where)
        is_chat = not isinstance(exchange.prompt, str)
        self._has_chats |= is_chat
        drafts = [Draft(row.where, [piece], framed=False) for piece in pieces]
        yield DraftGroup(drafts, exchange.numbers, is_chat=is_chat)

    def _kept(self, group: DraftGroup, encoded: Iterator[Example | None]) -> Iterator[Example]:
        where = group.drafts[0].where
        opening = self._opening(is_chat=group.is_chat)
        texts = []
        for example in itertools.islice(encoded, len(group.drafts)):
            assert example is not None
            ids = example.input_ids.tolist()
            added = [] if ids[: len(opening)] == opening else opening
            may_score = [False] * len(added) + example.supervised.tolist()
            texts.append(Answered(added + ids, 0, may_score))
        prompt, *sequences = texts
        for fitted in self._answer_fitter.fit(prompt.ids, sequences, dict(group.numbers), where):
            example = self._recorded(fitted)
            self._fitter.check_ids(example.input_ids, where)
            yield example

    def _recorded(self, fitted: Fitted) -> Example:
        self._record_group(fitted.sequences, fitted.numbers)
        self._prompt_lengths.append(fitted.prompt_length)
        overflow = np.array(fitted.overflow, np.int64)
        return Example.joined([*fitted.sequences, Example(overflow, np.zeros(len(overflow), bool))])

    def _opening(self, *, is_chat: bool) -> list[int]:
        """Returns the ids that a sequence must start with. A chat's template writes its own."""
        bos_id = self._vocabulary.tokenizer.bos_token_id
        if self._config.method in ("orpo", "cpo"):  # TRL gives these any BOS that there is
            return [] if bos_id is None else [bos_id]
        return [] if is_chat else self._text_opening

    @cached_property
    def _text_opening(self) -> list[int]:
        return framing(self._vocabulary.tokenizer).opening
