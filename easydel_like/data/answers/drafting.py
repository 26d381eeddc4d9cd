"""A prompt and its answers as the texts to tokenise."""

from functools import cached_property

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.data.answers.reading import MARKUPS, Exchange, is_axolotls_chat
from easydel_like.data.chat.drafter import ChatDrafter
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.draft import Draft, Piece
from easydel_like.data.findings import Findings
from easydel_like.data.reading.row import Row
from easydel_like.data.shapes import Drafter
from easydel_like.data.vocabulary import Vocabulary


class AnswerWriter:
    """Writes out the exchanges of one entry."""

    def __init__(
        self,
        spec: DatasetSpec,
        vocabulary: Vocabulary,
        drafter: Drafter,
        findings: Findings,
        data_version: int,
    ) -> None:
        self._drafter = drafter
        self._spec = spec
        self._vocabulary = vocabulary
        self._findings = findings
        self._data_version = data_version
        self._chat_reader = ChatReader(spec, data_version)

    def pieces(self, exchange: Exchange, row: Row) -> list[Piece]:
        """Returns the prompt alone, and then the prompt with each answer.

        Their spans are what may be scored, if it comes after the prompt.
        """
        prompt = exchange.prompt
        if isinstance(prompt, str):
            whole = [f"{prompt}{answer}" for answer in exchange.answers]
            if not self._spec.type:  # a type's own markup is meant to hold them
                for text in whole:
                    self._drafter.check_special_tokens(Draft(row.where, [Piece(text, [])]), row)
            return [Piece.whole(text, True) for text in (prompt, *map(self._ended, whole))]
        try:
            return self._chat_pieces(prompt, exchange, row)
        except TemplateFault as fault:
            raise row.error(f"{fault}. Mend the row, or choose another chat_template.") from None

    def _ended(self, text: str) -> str:
        """Appends EOS, unless the text ends with it or with another token that ends a turn."""
        endings = self._vocabulary.endings
        if str(self._spec.type).startswith(tuple(MARKUPS)):
            return text
        if not self._spec.append_eos or text.rstrip().endswith(endings):
            return text
        eos = self._vocabulary.tokenizer.eos_token
        if eos is None:
            raise UserError(
                "The tokenizer has no EOS to end answers with. "
                "Set special_tokens: {eos_token: ...}."
            )
        return text + eos

    def _chat_pieces(self, prompt: list[object], exchange: Exchange, row: Row) -> list[Piece]:
        template = self._vocabulary.template
        context = self._chat_reader.read(row, prompt, [])
        pieces = [Piece("", [])]
        if context.messages:
            pieces = [Piece(template.render(context.messages, context.variables, prompt=True), [])]
        for answer in exchange.answers:
            chat = self._chat_reader.read(row, prompt, list(answer))
            if len(chat.messages) == len(context.messages):
                raise row.error("an answer has no messages. Fill it in, or remove the row.")
            self._drafter.check_special_tokens(chat, row)
            piece = self._piece(chat, len(context.messages), row)
            pieces.append(piece.without_end_space() if is_axolotls_chat(self._spec) else piece)
        return pieces

    def _piece(self, chat: Chat, first: int, row: Row) -> Piece:
        """Renders a chat whose answer starts at the message `first`."""
        if self._data_version == 1:
            return Piece.whole(
                self._vocabulary.template.render(chat.messages, chat.variables), True
            )
        if chat.weights:
            raise row.error(
                "a message has a weight, and an answer is scored as a whole. Give 0 or 1."
            )
        is_all_scored = all(chat.trained[first:])
        drafter = self._whole_drafter if is_all_scored else self._masking_drafter
        return drafter.single_piece(chat._replace(has_flags=False), row.where)

    @cached_property
    def _whole_drafter(self) -> ChatDrafter:
        return ChatDrafter(self._spec, self._vocabulary.template, False, self._findings)

    @cached_property
    def _masking_drafter(self) -> ChatDrafter:
        return ChatDrafter(self._spec, self._vocabulary.template, True, self._findings)
