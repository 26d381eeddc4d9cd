"""A prompt and its answers as the texts to tokenise."""

from functools import cached_property

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.data.answers.reading import MARKUPS, Exchange, is_axolotls_chat
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.chat.omissions import OmissionCheck
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.tracing import trace
from easydel_like.data.draft import Draft, Piece
from easydel_like.data.findings import Findings
from easydel_like.data.reading.row import Row
from easydel_like.data.shapes import Drafter
from easydel_like.data.vocabulary import Vocabulary


class AnswerWriter:
    """Writes out the exchanges of one entry."""

    def __init__(
        self, spec: DatasetSpec, vocabulary: Vocabulary, drafter: Drafter, findings: Findings
    ) -> None:
        self._drafter = drafter
        self._spec = spec
        self._vocabulary = vocabulary
        self._findings = findings
        self._chat_reader = ChatReader(spec)

    def texts(self, exchange: Exchange, row: Row) -> list[str]:
        """Returns the prompt alone, and then the prompt with each answer."""
        prompt = exchange.prompt
        if isinstance(prompt, str):
            whole = [f"{prompt}{answer}" for answer in exchange.answers]
            if not self._spec.type:  # a type's own markup is meant to hold them
                for text in whole:
                    self._drafter.check_special_tokens(Draft(row.where, [Piece(text, [])]), row)
            return [prompt, *(self._ended(text) for text in whole)]
        try:
            return self._chat_texts(prompt, exchange, row)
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

    def _chat_texts(self, prompt: list[object], exchange: Exchange, row: Row) -> list[str]:
        template = self._vocabulary.template
        context = self._chat_reader.read(row, prompt, [])
        texts = [""]
        if context.messages:
            texts = [template.render(context.messages, context.variables, prompt=True)]
        for answer in exchange.answers:
            chat = self._chat_reader.read(row, prompt, list(answer))
            if len(chat.messages) == len(context.messages):
                raise row.error("an answer has no messages. Fill it in, or remove the row.")
            text = template.render(chat.messages, chat.variables)
            self._drafter.check_special_tokens(chat, row)
            self._check(chat, text, row.where)
            texts.append(text.rstrip() if is_axolotls_chat(self._spec) else text)
        return texts

    def _check(self, chat: Chat, text: str, where: str) -> None:
        """Reports what the template leaves out of a chat."""
        self._omissions.check_chat(chat._replace(has_flags=False), text, where, masked=True)
        if chat.has_flags:
            self._findings.left_out("a message's loss flag, since whole answers are scored", where)
        try:
            lost = trace(self._vocabulary.template, chat, text).lost
        except TemplateFault:
            self._findings.doubt("the chat template rewrites turns, and may lose text", where)
            return
        for each in lost:
            self._omissions.report(each, chat, where)

    @cached_property
    def _omissions(self) -> OmissionCheck:
        return OmissionCheck(self._vocabulary.template, self._findings)
