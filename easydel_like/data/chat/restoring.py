"""Reasoning put back into the last answer, for templates that cut it from every answer."""

from easydel_like.data.chat.messages import Chat, Message
from easydel_like.data.chat.reasoning import REASONING_KEYS, Tags, split_reasoning
from easydel_like.data.chat.template import Template
from easydel_like.data.chat.tracing import Kind
from easydel_like.data.chat.turns import Turn
from easydel_like.data.draft import Piece, Span


def restorable_tags(template: Template, chat: Chat) -> Tags | None:
    """Returns the tags to put reasoning between, or None if the generation prompt closes them."""
    tags = template.reasoning_tags
    header = template.headers(chat.variables).after_question
    prompt = header.common + (header.prompt or "")
    return None if tags is None or prompt.rstrip().endswith(tags.closing) else tags


def with_reasoning(template: Template, chat: Chat, piece: Piece, turns: list[Turn]) -> Piece | None:
    """Returns the generation prompt, the reasoning and the answer; None if they do not fit so."""
    *before, message = chat.messages
    tags = restorable_tags(template, chat)
    turn = next((turn for turn in turns if turn.message == len(before)), None)
    if tags is None or turn is None or not before:
        return None
    if any(place.text.kind is Kind.REASONING for place in turn.places):
        return None  # only a part was cut

    prompt = template.render(before, chat.variables, prompt=True)
    earlier = [span for span in piece.spans if span.start < turn.start]
    earlier_texts = [other.places[-1].end for other in turns if other.start < turn.start]
    if earlier and not prompt.startswith(piece.text[: max(earlier_texts, default=0)]):
        return None  # their spans would move
    spans = [Span(start, len(prompt) if end > turn.start else end) for start, end in earlier]

    opened = prompt + _block(message, tags, is_open=prompt.rstrip().endswith(tags.opening))
    # The answer resumes after any empty block that the template wrote itself.
    first_text = turn.places[0].start
    lead = piece.text[turn.start : first_text].rpartition(tags.closing)[2].lstrip()
    resumed = first_text - len(lead)
    shift = len(opened) - resumed
    for start, end in piece.spans:
        if end > resumed:
            new_start = len(prompt) if start <= resumed else start + shift
            spans.append(Span(new_start, end + shift))
    return Piece(opened + piece.text[resumed:], spans)


def _block(message: Message, tags: Tags, is_open: bool) -> str:
    """Returns a message's reasoning with its tags. With `is_open`, the prompt wrote the first."""
    opening, reasoning, closing, answer = split_reasoning(message["content"], tags)
    if reasoning.strip():
        space = answer.removesuffix(answer.lstrip())
        block = (opening or f"{tags.opening}\n") + reasoning + closing + space
    else:
        block = tags.around(message[REASONING_KEYS[0]])
    return block.lstrip().removeprefix(tags.opening).lstrip() if is_open else block
