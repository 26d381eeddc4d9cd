"""A chat as text, with the stretches to supervise."""

from easydel_like.config import DatasetSpec
from easydel_like.data.draft import Draft, Notes, Piece, Span
from easydel_like.data.messages import Chat, Message
from easydel_like.data.rendering import Template, TemplateFault
from easydel_like.data.row import Row
from easydel_like.data.turns import TurnFinder


class ChatDrafter:
    def __init__(self, spec: DatasetSpec, template: Template, eos: str | None, masked: bool, notes: Notes) -> None:
        self._template, self._eos, self._masked, self._notes = template, eos, masked, notes
        self._finder = TurnFinder(template)
        self._on_eos, self._on_eot = spec.train_on_eos, spec.train_on_eot or spec.train_on_eos
        self._is_first = True

    def draft(self, chat: Chat, row: Row) -> Draft:
        if not chat.messages:
            return Draft(row.where, [], framed=False)
        try:
            text = self._template.render(chat.messages, chat.variables)
            self._check_nothing_is_lost(chat, text, row)
            spans = self._spans(chat, text) if self._masked else [(0, len(text))]
            if self._is_first:
                self._check_template(chat)
        except TemplateFault as fault:
            raise row.error(f"{fault}. Mend the row, or choose another chat_template.") from None
        return Draft(row.where, [Piece(text, spans)], framed=False)

    def _spans(self, chat: Chat, text: str) -> list[Span]:
        trained = [index for index, flag in enumerate(chat.trained) if flag]
        wanted = trained
        if "all" in (self._on_eos, self._on_eot):
            # Some templates fold the system prompt into another turn, so it has no end of its own.
            wanted = [i for i, message in enumerate(chat.messages) if chat.trained[i] or message["role"] != "system"]
        spans = []
        for index, turn in self._finder.find(chat, text, wanted).items():
            policy = self._on_eos if self._eos and text.endswith(self._eos, 0, turn.end) else self._on_eot
            is_trained = chat.trained[index]
            ends = {"all": True, "turn": is_trained, "last": [index] == trained[-1:], "none": False}[policy]
            spans.append((turn.start if is_trained else turn.body_end, turn.end if ends else turn.body_end))
        return spans

    def _check_nothing_is_lost(self, chat: Chat, text: str, row: Row) -> None:
        for message, trained in zip(chat.messages, chat.trained, strict=True):
            if "tool_calls" in message:
                self._check_calls(chat, text, message)
            elif trained and not message["content"]:
                self._notes.setdefault(
                    "empty", f"{row.where}: a turn is empty, which teaches the model to stop at once."
                )
            elif message["role"] != "assistant" and not _is_written(message["content"], text):
                role = message["role"]
                self._notes.setdefault(role, f"{row.where}: the chat template leaves out or rewrites a {role} turn.")
        if "tools" in chat.variables and "tools" not in self._template.source:
            self._notes.setdefault(
                "tools", f"{row.where}: the chat template does not write tools, so their schemas are not trained on."
            )

    def _check_calls(self, chat: Chat, text: str, message: Message) -> None:
        """A call's name may occur anywhere, so the sign of a lost call is that the text is the same without it."""
        calls = message["tool_calls"]
        silent = {key: value for key, value in message.items() if key != "tool_calls"}
        for fewer in [silent] + [message | {"tool_calls": calls[:-1]}] * (len(calls) > 1):
            others = [fewer if other is message else other for other in chat.messages]
            try:
                without = self._template.render(others, chat.variables)
            except TemplateFault:
                continue
            if without == text:
                raise TemplateFault(f"the chat template leaves out the call of {calls[-1]['function']['name']}")

    def _check_template(self, chat: Chat) -> None:
        self._is_first = False
        if "strftime_now" in self._template.source and "date_string" not in chat.variables:
            self._notes["date"] = (
                "The chat template may write today's date, and a run cannot resume on other tokens. "
                "Set dataset_prepared_path, or fix the date in the entry's chat_template_kwargs."
            )
        if not self._masked or self._template.terminators:
            return
        closing = self._template.answer_closings[1].strip()
        self._notes["terminator"] = (
            f"The chat template ends an answer with {closing!r}, which is not a token, so generation will not stop at "
            "it. Add it under special_tokens."
            if closing
            else "The chat template ends an answer with no token, so the model will not learn to stop. Add "
            "{{ eos_token }} to it, or name the tokens that end a turn in eot_tokens."
        )


def _is_written(content: str, text: str) -> bool:
    """Templates trim content, and escape tool results, but leave a first word alone."""
    word = content.lstrip()[:40].partition(" ")[0]
    return not word.isalnum() or word in text
