"""An example, and a group of them: what every row becomes, and every batch is made of."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from easydel_like.data.images.imager import Picture
from easydel_like.data.matching import common_prefix_length

IGNORED = -100  # the label of a token that is not supervised
WEIGHT = "target_weight"  # among an example's values per token: the weight of its loss


class PromptIds(list[int]):
    """A prompt's token ids, with the images whose placeholders are among them."""

    def __init__(self, ids: Iterable[int], images: tuple[Picture, ...] = ()) -> None:
        super().__init__(ids)
        self.images = images

    def __add__(self, more: list[int]) -> "PromptIds":  # type: ignore[override]
        """Keeps the images, so that a prompt and its answer can be trained on."""
        return PromptIds([*self, *more], self.images)


def images_of(prompt: object) -> tuple[Picture, ...]:
    """Returns a prompt's images. Plain ids have none."""
    return prompt.images if isinstance(prompt, PromptIds) else ()


class Example(NamedTuple):
    """A sequence of tokens, and which of them the model learns to predict.

    Attributes:
      input_ids: The token ids, as a NumPy array.
      supervised: Whether each token is a target. The first never is.
      prompt_length: The tokens before the answer, if the row had a prompt and answers.
      per_token: Further numbers for each token as a target, by name, such as its weight.
      images: The images whose placeholders are among the tokens, in order.

    Example:
      >>> Example.of_answer(prompt=[5, 6], answer=[7]).supervised.tolist()
      [False, False, True]
    """

    input_ids: np.ndarray
    supervised: np.ndarray
    prompt_length: int | None = None
    per_token: Mapping[str, np.ndarray] = {}
    images: tuple[Picture, ...] = ()

    @classmethod
    def of_answer(cls, prompt: ArrayLike, answer: ArrayLike) -> "Example":
        """Returns a prompt's ids, with any images, and then an answer's, which are supervised."""
        length = np.size(prompt)
        ids = np.concatenate([prompt, answer]).astype(np.int32)
        return cls(ids, np.arange(len(ids)) >= max(length, 1), length, {}, images_of(prompt))

    @property
    def prompt(self) -> np.ndarray:
        """The ids before the answer."""
        return self.input_ids[: self.prompt_length or 0]

    def start(self, length: int | None = None) -> "PromptIds":
        """Returns the first tokens, or else all, as a prompt with its images."""
        ids = self.input_ids[:length].tolist()
        return PromptIds(ids, tuple(x for x in self.images if x.stop <= len(ids)))

    @property
    def weights(self) -> np.ndarray:
        """The weight of each token's loss. It is 1 unless the data gives another."""
        weights = self.per_token.get(WEIGHT)
        return np.ones(len(self.input_ids), np.float32) if weights is None else weights

    def cut(self, start: int, end: int | None = None) -> "Example":
        """Returns the tokens from `start` up to `end`, whose first is then no target.

        It keeps the images before its end, unless it loses its start.
        """
        supervised = self.supervised[start:end].copy()
        supervised[:1] = False
        prompt_length = self.prompt_length and max(self.prompt_length - start, 0)
        per_token = {name: values[start:end] for name, values in self.per_token.items()}
        ids = self.input_ids[start:end]
        is_whole = len(ids) == len(self.input_ids)
        images = tuple(x for x in self.images if is_whole or (start == 0 and x.stop < len(ids)))
        return Example(ids, supervised, prompt_length, per_token, images)

    def with_unscored_images(self) -> "Example":
        """Returns it with no placeholder of its images as a target."""
        if not self.images:
            return self
        is_placeholder = self.input_ids == self.images[0].imager.token_id
        is_placeholder[self.images[-1].stop :] = False  # a model may have sampled one
        return self._replace(supervised=self.supervised & ~is_placeholder)

    @property
    def image_digests(self) -> list[str]:
        """What tells its images from others, whose tokens may be the same."""
        return [picture.digest for picture in self.images]


class PromptRow(NamedTuple):
    """The row behind a prompt that the model is to answer, as its rewards get it."""

    prompt: str | list[Any]  # a text, or messages
    columns: Mapping[str, Any]  # all of the row's
    where: str
    answer: Any = None  # the content of the assistant's turn that ended the row's chat

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def last_words(self) -> str:
        """The text, or the last message's, as a report shows it."""
        content = self.prompt if isinstance(self.prompt, str) else self.prompt[-1].get("content")
        if not isinstance(content, list):
            return str(content)
        return " ".join(part.get("text") or f"[{part.get('type')}]" for part in content)


class GroupLayout(NamedTuple):
    """What all groups of a run have in common."""

    size: int = 1
    extra_names: tuple[str, ...] = ()  # sorted
    has_prompt: bool = False  # whether the examples are answers to one prompt

    @property
    def has_several_answers(self) -> bool:
        return self.has_prompt and self.size > 1

    def __str__(self) -> str:
        sequences = "1 sequence" if self.size == 1 else f"{self.size} sequences"
        after = " after a prompt" if self.has_prompt else ""
        numbers = f"the numbers {', '.join(self.extra_names)}" if self.extra_names else "no numbers"
        return f"{sequences}{after} and {numbers}"


class ExampleGroup(NamedTuple):
    """The examples of one row. They are dropped, held out, shuffled and packed together.

    Attributes:
      examples: In the order of the `Group` that they were made of.
      extras: Numbers that go with them, by name. The loss finds them in `batch.numbers`.
      origin: A hash of the row, which its copies and its other groups have too.
      overflow: Ids that were cut from the last example. They are stored, but are in no batch.
      row: What rewards need of the row, if the model is to write the answer.

    Example:
      >>> ExampleGroup([Example.of_answer([5, 6], answer) for answer in ([7], [8, 9])]).length
      7
    """

    examples: Sequence[Example]
    extras: Mapping[str, float] = {}
    origin: int = 0
    overflow: np.ndarray = np.zeros(0, np.int32)
    row: PromptRow | None = None

    @property
    def layout(self) -> GroupLayout:
        """What it must have in common with a run's other groups."""
        size = len(self.examples)
        is_plain = size == 1 and not self.extras
        has_prompt = self.examples[0].prompt_length is not None and not is_plain
        return GroupLayout(size, tuple(sorted(self.extras)), has_prompt)

    @property
    def length(self) -> int:
        """The tokens in all its examples."""
        return sum(len(example.input_ids) for example in self.examples)

    @property
    def prefix_length(self) -> int:
        """The tokens of the prompt that every example starts with."""
        first, *others = (example.prompt.tolist() for example in self.examples)
        return min([len(first), *(common_prefix_length(first, other) for other in others)])


def origin_of(contents: Iterable[str | ArrayLike]) -> int:
    """Returns a hash of a row's texts or token ids, which is the same for its copies."""
    state = xxhash.xxh3_64()
    for content in contents:
        if isinstance(content, str):
            state.update(content.encode(errors="surrogatepass") + b"\0")
        else:
            state.update(np.ascontiguousarray(content, "<i8").data)
    return state.intdigest()
