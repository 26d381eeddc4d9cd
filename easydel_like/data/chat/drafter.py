"""A chat as one or more texts, with the spans to supervise."""

from itertools import compress
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.console import log
from easydel_like.data.chat.masks import Masker
from easydel_like.data.chat.messages import Chat
from easydel_like.data.chat.omissions import OmissionCheck
from easydel_like.data.chat.renderer import TemplateFault
from easydel_like.data.chat.restoring import restorable_tags, with_reasoning
from easydel_like.data.chat.template import Template
from easydel_like.data.chat.tracing import Kind, Text, Trace, trace
from easydel_like.data.chat.turns import Turn, find_turns
from easydel_like.data.draft import Draft, Piece, Span
from easydel_like.data.findings import Findings
from easydel_like.data.reading.row import Row


class _View(NamedTuple):
    """A rendering of a whole chat or of its start, and the messages that it is to train."""

    chat: Chat
    text: str
    trace: Trace
    trained: set[int]
    deferred: set[int]  # answers that lose text here, and are left to a shorter rendering
    is_whole: bool


class ChatDrafter:
    """Drafts the chats of one entry. With `masked` off, prompts are supervised too."""

    def __init__(
        self,
        spec: DatasetSpec,
        template: Template,
        masked: bool,
        findings: Findings,
        data_version: int = 2,
    ) -> None:
        self._wants_to_stop = data_version > 1 and spec.train_on_eos != "none"
        self._template = template
        self._masked = masked
        self._findings = findings
        self._masker = Masker(spec, template)
        self._omissions = OmissionCheck(template, findings)
        self._is_first = True

    def drafts(self, chat: Chat, row: Row) -> list[Draft]:
        """Returns the whole chat, after a shorter one for each answer that loses text in it."""
        if not chat.messages:
            return [Draft(row.where, [], framed=False)]
        try:
            pieces = self._pieces(chat, row.where)
            if self._is_first:
                self._check_template()
        except TemplateFault as fault:
            raise fault.about(row) from None
        return [
            Draft(row.where, [piece], framed=False, is_extra=number > 0)
            for number, piece in enumerate(pieces)
        ]

    def single_piece(self, chat: Chat, where: str) -> Piece:
        """Returns the whole chat alone. What its earlier answers lose in it is reported."""
        return self._pieces(chat, where, may_defer=False)[0]

    def _pieces(self, chat: Chat, where: str, may_defer: bool = True) -> list[Piece]:
        calls = (len(x.get("tool_calls", ())) for x in compress(chat.messages, chat.trained))
        if self._wants_to_stop and max(calls, default=0) > 1 and self._template.stops_between_calls:
            raise TemplateFault(
                "an answer has several calls, and with this chat template generation stops after "
                "the first. Give each call a turn of its own"
            )
        text = self._template.render(chat.messages, chat.variables)
        self._omissions.check_chat(chat, text, where, self._masked)
        try:
            traced = trace(self._template, chat, text)
        except TemplateFault:
            if self._masked:
                raise
            self._findings.doubt("the chat template rewrites turns, and may lose text", where)
            return [Piece.whole(text, True)]

        trained = {index for index, is_trained in enumerate(chat.trained) if is_trained}
        view = self._view(chat, text, traced, trained, is_whole=True)
        if not may_defer:
            view = view._replace(trained=trained, deferred=set())
        whole = self._piece(view, where)
        pieces = [whole]
        if view.deferred and not whole.spans:
            pieces = []
            self._findings.left_out("the turns after a chat's last trained answer", where)
        while view.deferred:
            # The model wrote the latest of these answers with nothing after it.
            size = max(view.deferred) + 1
            chat = chat._replace(messages=chat.messages[:size], trained=chat.trained[:size])
            text = self._template.render(chat.messages, chat.variables)
            traced = trace(self._template, chat, text)
            view = self._view(chat, text, traced, view.deferred, is_whole=False)
            pieces.append(self._piece(view, where))
        return pieces[::-1]

    def _view(
        self,
        chat: Chat,
        text: str,
        traced: Trace,
        wanted: set[int],
        is_whole: bool,
    ) -> _View:
        """Decides which of the `wanted` messages a rendering trains, and which it defers."""
        earlier = wanted - {len(chat.messages) - 1}
        deferred = {
            lost.message
            for lost in traced.lost
            if lost.message in earlier and self._is_kept_when_last(chat, lost)
        }
        return _View(chat, text, traced, wanted - deferred, deferred, is_whole)

    def _is_kept_when_last(self, chat: Chat, lost: Text) -> bool:
        """Whether a text that the template cuts from an earlier answer can be trained apart."""
        template = self._template
        message = chat.messages[lost.message]
        if message["role"] != "assistant":
            return False
        if lost.kind is Kind.REASONING:
            return template.writes_reasoning or restorable_tags(template, chat) is not None
        is_beside_call = lost.kind is Kind.CONTENT and "tool_calls" in message
        return is_beside_call and template.writes_text_beside_call

    def _piece(self, view: _View, where: str) -> Piece:
        """Masks a rendering, and reports what stays lost from it."""
        chat = view.chat
        if view.is_whole:
            missing = [lost for lost in view.trace.lost if lost.message not in view.deferred]
        else:
            missing = [lost for lost in view.trace.lost if lost.message in view.trained]
        last = view.trained & {len(chat.messages) - 1}
        cut = [lost for lost in missing if lost.kind is Kind.REASONING and lost.message in last]
        for lost in missing:
            if lost not in cut:
                self._omissions.report(lost, chat, where)

        trains_all = view.is_whole and not self._masked
        if trains_all and not view.deferred and not cut:
            return Piece.whole(view.text, True)
        turns = find_turns(self._template, chat, view.text, view.trace.places)
        if trains_all:
            spans = self._masker.all_but(view.text, turns, view.deferred)
        else:
            _check_found(view, turns)
            spans = self._masker.spans(chat, view.text, turns, view.trained, view.is_whole)
        piece = Piece(view.text, spans)
        if cut:
            restored = with_reasoning(self._template, chat, piece, turns)
            # Reasoning both in the content and in a field leaves one of them out.
            if restored is None or len(cut) > 1:
                self._omissions.report(cut[0], chat, where)
            piece = restored or piece
        return _with_message_weights(piece, chat, turns) if chat.weights and self._masked else piece

    def _check_template(self) -> None:
        """Refuses a template with which the model cannot stop, and says how an odd one does."""
        self._is_first = False
        if tokens := self._template.role_tokens:
            log.info(
                "The chat template ends an answer only with the next turn's %s, so that token is "
                "trained, and is added after a chat's last answer.",
                tokens.after_answer,
            )
        if not self._masked or self._template.terminators or not self._wants_to_stop:
            return
        if closing := self._template.answer_closings.last.strip():
            raise UserError(
                f"The chat template ends an answer with {closing!r}, which is not a token, so the "
                f"model could not stop. Set special_tokens: {{eos_token: {closing!r}}}."
            )
        raise UserError(
            "The chat template ends an answer with no token, so the model could not learn to stop. "
            "Add {{ eos_token }} to it, or name the tokens that end a turn in eot_tokens."
        )


def _with_message_weights(piece: Piece, chat: Chat, turns: list[Turn]) -> Piece:
    """Gives a message's weight to all from the end of the turn before it to the end of its own."""
    edges = [0, *(turn.end for turn in turns[:-1]), len(piece.text)]
    weights = tuple(
        (Span(start, end), chat.weights[turn.message])
        for turn, start, end in zip(turns, edges, edges[1:], strict=False)
        if turn.message in chat.weights
    )
    return piece._replace(weights=weights)


def _check_found(view: _View, turns: list[Turn]) -> None:
    """Raises if a message with text is to be trained, and is not among the turns."""
    for index in sorted(view.trained - {turn.message for turn in turns}):
        message = view.chat.messages[index]
        if message["content"].strip():
            raise TemplateFault(
                f"message {index + 1} ({message['role']}) cannot be found in what the chat "
                "template writes"
            )
