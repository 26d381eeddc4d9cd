"""The ways in which an answer carries its reasoning: in a field, or between tags in its content."""

import re
from typing import NamedTuple

# Templates differ in which of these they read.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class Tags(NamedTuple):
    """What stands around reasoning that is written inside an answer."""

    opening: str
    closing: str
    after: str  # the space between the closing tag and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opening}\n{reasoning.strip()}\n{self.closing}{self.after}"


KNOWN_TAGS = (
    Tags("<think>", "</think>", after="\n\n"),
    Tags("<|channel>thought", "<channel|>", after=""),
    Tags("<seed:think>", "</seed:think>", after=""),
)


class Split(NamedTuple):
    """An answer's content in four parts. With no reasoning, all but `answer` are empty."""

    opening: str
    reasoning: str
    closing: str
    answer: str


def tags_of(template: str) -> Tags | None:
    """Returns the tags that a template knows: usual ones, or those at which it cuts content."""
    for tags in KNOWN_TAGS:
        if tags.opening in template or tags.closing in template:
            return tags
    if found := re.search(r"""split\(\s*["'](</\w+>|\[/\w+\])["']""", template):
        return Tags(found[1].replace("/", ""), found[1], after="")
    return None


def split_reasoning(content: str, tags: Tags | None) -> Split:
    """Splits an answer. The opening tag may be missing, since some generation prompts write it."""
    if tags is None or tags.closing not in content:
        return Split("", "", "", content)
    before, closing, answer = content.rpartition(tags.closing)
    is_opened = before.lstrip().startswith(tags.opening)
    start = before.index(tags.opening) + len(tags.opening) if is_opened else 0
    return Split(before[:start], before[start:], closing, answer)


class Marks(NamedTuple):
    """What a model writes around its reasoning, and before an answer that has none."""

    opening: str
    closing: str
    direct: str = ""

    def split(self, text: str, *, is_open: bool) -> Split:
        """Splits what a model wrote. With `is_open`, it is reasoning until that is closed."""
        if self.closing in text:
            return split_reasoning(text, Tags(self.opening, self.closing, after=""))
        before, opening, after = text.partition(self.opening)
        if opening and not before.strip():
            return Split(before + opening, after, "", "")
        if is_open:
            return Split("", text, "", "")
        return Split("", "", "", text.removeprefix(self.direct))
