"""A prompt and its answers, if it has any, as the texts to tokenise."""

from collections.abc import Sequence
from functools import cached_property

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.config.dataset import PREFERENCE_CHAT_TYPES
from easydel_like.data.answer_rows import MARKUPS
from easydel_like.data.chat.drafter import ChatDrafter
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.chat.omissions import OmissionCheck
from easydel_like.data.chat.prompts import render_prompt
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.draft import Draft, DraftGroup, Piece
from easydel_like.data.entry import Entry
from easydel_like.data.example import PromptRow
from easydel_like.data.groups import Group
from easydel_like.data.images.parts import holds_pixels, with_image_parts
from easydel_like.data.reading.columns import CHAT_KEYS
from easydel_like.data.reading.prompts import as_messages
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.tokenizer import framing

REFUSED_KEYS = ("formatting_func", "response_template", "field_weight")
# They choose what supervised fine-tuning trains. Of an answer, all the assistant's turns count.
MASK_KEYS = ("roles_to_train", "train_on_eos", "train_on_eot")


class AnswerDrafter:
    """Drafts the groups of one entry that have a prompt. With `adds_bos`, chats get BOS too."""

    def __init__(self, entry: Entry, adds_bos: bool) -> None:
        self._entry = entry
        self._adds_bos = adds_bos
        self._vocabulary = entry.vocabulary
        defaults = {key: DatasetSpec.model_fields[key].default for key in MASK_KEYS}
        self._spec = entry.spec.model_copy(update=defaults)
        self._refused_keys = entry.spec.changed(*REFUSED_KEYS)
        self._chat_reader = ChatReader(
            self._spec, entry.config.data_version, entry.imager is not None
        )

    def drafts(self, group: Group, row: Row) -> DraftGroup:
        """Returns the prompt alone, and then the prompt with each answer.

        Their spans are what may be scored, if it comes after the prompt.
        """
        prompt = group.prompt
        answers = group.sequences
        assert prompt is not None
        if answers and self._refused_keys:
            raise UserError(
                f"{self._refused_keys[0]} does not go with rows of a prompt and its answers. Make "
                "the rows beforehand, with the columns that docs/guides/preferences.md names."
            )
        is_chat = any(isinstance(content, list) for content in (prompt, *answers))
        is_chat |= self._entry.has_images(row)
        prompt_row = None
        images: Sequence[object] = ()
        if is_chat:
            self._entry.keys_used.update(set(CHAT_KEYS) - set(MASK_KEYS))
            turns = as_messages(prompt, "user")
            if self._entry.imager:
                images = self._chat_reader.read(row, turns, []).images
            if answers:
                pieces = self._chat_pieces(
                    turns, [as_messages(x, "assistant") for x in answers], row
                )
            else:
                pieces, prompt_row = self._lone_chat(turns, row)
        else:
            assert isinstance(prompt, str)
            pieces = [Piece(prompt, []), *(self._text_piece(prompt + x, row) for x in answers)]
            prompt_row = None if answers else PromptRow(prompt, Fields(row.fields), row.where)
        drafts = [Draft(row.where, [piece], framed=False) for piece in pieces]
        drafts = self._entry.with_images(drafts, images)
        return DraftGroup(drafts, group.numbers, start_ids=self._start_ids(is_chat), row=prompt_row)

    def _start_ids(self, is_chat: bool) -> list[int]:
        """Returns the ids that a sequence must start with. A chat's template writes its own."""
        bos_id = self._vocabulary.tokenizer.bos_token_id
        if self._adds_bos:
            return [] if bos_id is None else [bos_id]
        return [] if is_chat else self._text_start_ids

    @cached_property
    def _text_start_ids(self) -> list[int]:
        return framing(self._vocabulary.tokenizer).opening

    @cached_property
    def _ends_in_markup(self) -> bool:
        """Whether the entry's type ends each answer with a token. Plain text could not stop one."""
        markup = MARKUPS.get(str(self._spec.type).partition(".")[0])
        if markup is None or self._entry.config.data_version == 1:
            return markup is not None
        return len(self._vocabulary.encode(markup.end)) == 1

    def _text_piece(self, text: str, row: Row) -> Piece:
        """Appends EOS, unless the text ends with it or with another token that ends a turn."""
        spec = self._spec
        self._entry.keys_used.add("append_eos")
        if not spec.type:  # a type's own markup is meant to hold them
            self._entry.check_special_tokens(Draft(row.where, [Piece(text, [])]), row.where)
        if (
            not spec.append_eos
            or self._ends_in_markup
            or text.rstrip().endswith(self._vocabulary.endings)
        ):
            return Piece.whole(text, True)
        eos = self._vocabulary.tokenizer.eos_token
        if eos is None:
            raise UserError(
                "The tokenizer has no EOS to end answers with. "
                "Set special_tokens: {eos_token: ...}."
            )
        return Piece.whole(text + eos, True)

    def _lone_chat(self, turns: list[object], row: Row) -> tuple[list[Piece], PromptRow]:
        """Renders a prompt. If it ends with the assistant's turn, that is the row's own answer."""
        chat = self._chat_reader.read(row, turns, [])
        messages = list(chat.messages)
        has_answer = messages and messages[-1]["role"] == "assistant"
        answer = messages.pop().get("content") if has_answer else None
        chat = chat._replace(messages=messages, trained=[False] * len(messages))
        text = render_prompt(self._vocabulary.template, chat, row)
        self._omissions.check_prompt(chat, text, row.where)
        columns = Fields(row.fields)
        if chat.images:  # they could not be stored with the row, and would fill the memory
            messages = list(map(with_image_parts, messages))
            columns = Fields((x, value) for x, value in columns.items() if not holds_pixels(value))
        return [Piece(text, [])], PromptRow(messages, columns, row.where, answer)

    def _chat_pieces(
        self, prompt: list[object], answers: list[list[object]], row: Row
    ) -> list[Piece]:
        context = self._chat_reader.read(row, prompt, [])
        text = render_prompt(self._vocabulary.template, context, row) if context.messages else ""
        pieces = [Piece(text, [])]
        # Axolotl ends an answer with its last token, without the spaces after it.
        type_ = self._spec.type
        is_trimmed = type_ in PREFERENCE_CHAT_TYPES and type_ != "bradley_terry.chat_template"
        for answer in answers:
            chat = self._chat_reader.read(row, prompt, answer)
            if len(chat.messages) == len(context.messages):
                raise row.error("an answer has no messages. Fill it in, or remove the row.")
            self._entry.check_special_tokens(chat, row.where)
            try:
                piece = self._answer_piece(chat, len(context.messages), row)
            except TemplateFault as fault:
                raise fault.about(row) from None
            pieces.append(piece.without_end_space() if is_trimmed else piece)
        return pieces

    def _answer_piece(self, chat: Chat, first: int, row: Row) -> Piece:
        """Renders a chat whose answer starts at the message `first`."""
        if self._entry.config.data_version == 1:
            text = self._vocabulary.template.render(chat.messages, chat.variables)
            return Piece.whole(text, True)
        if chat.weights:
            raise row.error(
                "a message has a weight, and an answer is scored as a whole. Give 0 or 1."
            )
        drafter = self._whole_drafter if all(chat.trained[first:]) else self._masking_drafter
        return drafter.single_piece(chat._replace(has_flags=False), row.where)

    @cached_property
    def _omissions(self) -> OmissionCheck:
        return OmissionCheck(self._vocabulary.template, self._entry.findings)

    @cached_property
    def _whole_drafter(self) -> ChatDrafter:
        return ChatDrafter(self._spec, self._vocabulary.template, False, self._entry.findings)

    @cached_property
    def _masking_drafter(self) -> ChatDrafter:
        return ChatDrafter(self._spec, self._vocabulary.template, True, self._entry.findings)
