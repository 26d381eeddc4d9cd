"""Prompts for generation, written as the training rows were."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.data.chat.messages import Chat, ChatReader
from easydel_like.data.chat.renderer import Renderer, TemplateFault
from easydel_like.data.draft import Piece
from easydel_like.data.example import Example
from easydel_like.data.images.imager import imager_of
from easydel_like.data.images.marks import expanded, with_pictures
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import as_row
from easydel_like.data.terminal import printable_errors
from easydel_like.data.tokenizer import Tokenizer, framing


def render_prompt(renderer: Renderer, chat: Chat, row: Row) -> str:
    """Returns a chat's text with the generation prompt. Every prompt is written here."""
    if not chat.messages:
        raise row.error("its prompt has no messages. Give at least one.")
    try:
        return renderer.render(chat.messages, chat.variables, prompt=True)
    except TemplateFault as fault:
        raise fault.about(row) from None


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Mapping[str, Any]],
    *,
    chat: bool,
    tools: Sequence[Any] | str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    today: date | None = None,
) -> list[int]:
    """Returns the token ids that a model is to continue.

    Args:
        tokenizer: The model's tokenizer, with the chat template that it was trained with.
        prompt: A text, or a list of messages in any spelling that training rows may use.
        chat: Whether a text is a user's turn. Messages always go through the chat template.
        tools: Tool schemas, for a chat.
        chat_template_kwargs: Variables for the template. Plain text has no use for them.
        today: The date that the template writes, if it is not the present one.

    Returns:
        The ids, with BOS where training has it, and with no EOS appended.
    """
    if isinstance(prompt, str) and not chat:
        if tools:
            raise UserError("Tools are written by the chat template. Turn chat on, or omit them.")
        ids = tokenizer.encode(prompt, add_special_tokens=False)
        opening = framing(tokenizer).opening
        return ids if ids[: len(opening)] == opening else opening + ids

    if not tokenizer.chat_template:
        raise UserError("The tokenizer has no chat template. Give plain text, with chat off.")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    columns = {
        "tools": list(tools) if isinstance(tools, tuple) else tools,
        "chat_template_kwargs": dict(chat_template_kwargs or {}),
    }
    with printable_errors():
        row = as_row(columns, "The prompt")
        imager = imager_of(tokenizer)
        spec = DatasetSpec(data=[], formatting_func=None)
        read = ChatReader(spec, reads_images=imager is not None).read(row, messages, [])
        text = render_prompt(Renderer(tokenizer, today=today), read, row)
        if imager is None or not read.images:
            return tokenizer.encode(text, add_special_tokens=False)
        [(piece, pictures)] = expanded([Piece(text, [])], read.images, imager, row.where)
        bare = Example.of_answer(tokenizer.encode(piece.text, add_special_tokens=False), [])
        return with_pictures(bare, pictures, row.where).start()
